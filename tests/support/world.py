"""A machine on which the real engine is installed and activated, made once and then copied.

The catalogue is the real one, but for two tiny random models that stand under the names
qwen35_0p8b (dense) and qwen36_35b_a3b (mixture of experts, with vision).
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import tiny_qwen
from tests.support.cli import SHARED_CACHE, Cli
from tests.support.hub import FakeHub
from veizik.library.pull import Puller
from veizik.model.catalogue import BUNDLED_CATALOGUE
from veizik.vendor import quickstart
from veizik.vendor.packs import cache, engine_folder
from veizik_base.report import SILENT


def stand_ins():
    return {"qwen35_0p8b": tiny_qwen.dense(), "qwen36_35b_a3b": tiny_qwen.moe()}


class World:
    def __init__(self, folder):
        self.folder = folder
        self.cache = folder / "cache"
        self.catalogue = folder / "catalogue.json"
        self._share_the_engine_build()
        self._write_catalogue()
        template = self._user(folder / "installed")
        with FakeHub() as hub, pytest.MonkeyPatch.context() as patch:
            for model in stand_ins().values():
                hub.add(model.repo, model.hub_files(), tiny_qwen.REVISION)
            hub.patch(patch, folder)
            pack = quickstart.pack_for("cpu")
            quickstart.publish(template.home, pack, (), SILENT, self.catalogue)
            installed = quickstart.install_own(template.home, pack, SILENT)
            # One thread, since several crawl on a busy machine.
            (template.folder / "config.toml").write_text("threads = 1\n")
            home = self._user(_copy(template.folder, folder / "ready")).home
            for key in stand_ins():
                _pull(home, key)
        _pull(home, "smollm2_135m")
        quickstart.activate(home, installed, SILENT)

    def new_user(self, folder, *, activated=True, pulled=True):
        """Users share weights files, so a test that removes any needs `pulled=False`."""
        user = self._user(_copy(self.folder / ("ready" if activated else "installed"), folder))
        if not pulled:
            shutil.rmtree(user.home.state / "weights", ignore_errors=True)
        return user

    def _user(self, folder):
        return Cli(folder, {"VEIZIK_CACHE": self.cache})

    def _share_the_engine_build(self):
        engine_folder(SHARED_CACHE)
        self.cache.mkdir(parents=True)
        cache.cache_path(self.cache, "").symlink_to(cache.cache_path(SHARED_CACHE, ""))

    def _write_catalogue(self):
        catalogue = json.loads(BUNDLED_CATALOGUE.read_bytes())
        tiny = {key: model.catalogue_entry(key) for key, model in stand_ins().items()}
        catalogue["models"] = [tiny.get(model["key"], model) for model in catalogue["models"]]
        self.catalogue.write_text(json.dumps(catalogue))


def _pull(home, key):
    Puller(home, SILENT).pull(key)


def _copy(source, folder):
    return Path(shutil.copytree(source, folder, symlinks=True, dirs_exist_ok=True))
