"""A vendor's own models, through the real commands, daemon and engine. The weights are random."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, Popen

import pytest
from msgspec.structs import replace
from PIL import Image

from tests.support import tiny_qwen
from tests.support.cli import Cli
from tests.support.daemon import PASSWORD, daemon_process
from tests.support.damage import flip_a_bit
from tests.support.gguf_files import rewrite
from tests.support.hub import FakeHub
from tests.support.minilm import EMBEDDER, RERANKER
from tests.support.serving import serving
from tests.support.starting import guard
from veizik.device.licensee import Licensee
from veizik.guard.engine import check_engine
from veizik.library.packages import Packages
from veizik.library.pull import Puller
from veizik.model.catalogue import find_model
from veizik.model.store import WeightsStore
from veizik.vendor import models
from veizik.vendor.models import NewModel, add_model
from veizik_base.errors import (
    InputError,
    IntegrityError,
    NotActivatedError,
    NotAllowedError,
    UnavailableError,
    UsageError,
)
from veizik_base.report import SILENT
from veizik_installer import install as installer
from veizik_installer.publish import Publisher
from veizik_installer.store import Store
from veizik_manifests.manifest import MANIFEST_NAME

HOLD = (
    "import mmap, sys; file = open(sys.argv[1]); mapped = mmap.mmap(file.fileno(), 0, prot=1); "
    "print(); input()"
)


@dataclass
class Shop:
    folder: Path
    cli: Cli

    def __post_init__(self):
        self.state, self.release = self.folder / "publisher", self.folder / "release"
        self.publisher = Publisher(self.state)

    def publish(self, *arguments, **options):
        return self.cli("publish", *arguments, "--state", self.state, **options)

    def sell(self, key, version, *paths, **options):
        new = NewModel(key=key, version=version, paths=paths, **options)
        add_model(self.publisher, self.cli.home, new, SILENT)
        self.publisher.release()

    def variant(self, name):
        """Return the tiny model with other bytes, as a new fine-tune would have."""
        path = Path(shutil.copy(tiny_qwen.dense().gguf(), self.folder / f"{name}.gguf"))
        path.write_bytes(path.read_bytes()[:-8] + name.encode().ljust(8)[-8:])
        return path

    def customer(self, folder, models=None):
        user = Cli(folder, self.cli.extra_env)
        installer.install(Store(user.home.data), self.release, self.publisher.root_sha256)
        (folder / "config.toml").write_text("threads = 1\n")
        if models:
            terms = ("--owner", "A", "--models", models, "--password-stdin", "--json")
            state = ("--state", self.folder / "service")
            key = self.cli("licensing", "issue", *state, *terms, stdin=PASSWORD).json()["key"]
            user(
                "activate", "--key", key, "--password-stdin", "--key-store", "file", stdin=PASSWORD
            )
        return user


@pytest.fixture(scope="module")
def shop(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    shop = Shop(folder, Cli(folder / "home", {"VEIZIK_CACHE": world.cache}))
    shop.cli("licensing", "init", "--state", folder / "service")
    with (
        daemon_process(folder / "service", "--weights", folder / "paid") as daemon,
        FakeHub() as hub,
    ):
        shop.publish("init", "--licence-service", daemon.url)
        for model in (tiny_qwen.dense(), tiny_qwen.moe()):
            hub.add(model.repo, model.hub_files(), tiny_qwen.REVISION)
        shop.publish(
            "pack", "--version", "1.0.0", "--catalogue", world.catalogue, env=hub.env(folder)
        )
        shop.publish("release", "--to", shop.release, "--weights-to", folder / "paid")
        yield shop


def pull(user, name, **options):
    return Puller(user.home, SILENT, **options).pull(name)[1]


def update(user):
    installer.update(Store(user.home.data))
    return Packages(user.home, SILENT).update()


def kept(user, key):
    return [path.read_bytes() for path in WeightsStore(user.home).packaged_files(key)]


def test_a_held_version_stays_until_it_is_freed_or_withdrawn(shop, tmp_path):
    user = shop.customer(tmp_path / "user", "held")
    for version in ("1.0.0", "2.0.0", "3.0.0"):
        shop.sell("held", version, newest := shop.variant(version))

    def version():
        return Store(user.home.data).require().model_versions["held"]

    assert (
        "`veizik install held@1.0.0`" in user("install", "held", "--version", "1.0.0", code=2).err
    )
    assert "1.0.0, 2.0.0, 3.0.0" in user("install", "held@9.0.0", code=2).err
    assert not user("install", "held@1.0.0", "--hold", "--json").json()["held"]  # the engine
    found = user("update", "--check", "--json").json()
    (model,) = found["models"]
    assert (found["waiting"], model["held"]) == (False, True)
    assert 0 < model["size"] < newest.stat().st_size / 100  # Only a piece differs.
    update(user)
    pull(user, "held")
    assert version() == "1.0.0"
    shop.publisher.withdraw_model("held", "1.0.0")
    update(user)
    assert version() == "3.0.0"
    user("install", "held@2.0.0")
    assert version() == "2.0.0"
    update(user)
    assert version() == "3.0.0"
    user("install", "held@2.0.0", "--hold")
    user("install", "held", "--no-hold")
    assert version() == "3.0.0"


def test_a_private_model_is_updated_rolled_back_and_withdrawn(shop, tmp_path):
    user = shop.customer(tmp_path / "user", "acme")
    files = [shop.variant(f"v{number}") for number in range(4)]
    one, two, three, four = (path.read_bytes() for path in files)
    shop.sell("acme", "1.0.0", files[0])
    first = pull(user, "acme")  # It was released after the install.
    started = guard(user.home, "acme")
    assert (started.weights.model, first.type, started.weights.local) == (first, "q8_0", False)
    del started  # It holds the file open, which keeps that version from being deleted.

    shop.sell("acme", "2.0.0", files[1])
    waiting = user("update", "--check", "--json").json()
    assert (waiting["waiting"], waiting["models"][0]["offered"]) == (True, "2.0.0")
    assert kept(user, "acme") == [one]

    # Until the new version is whole, the old one runs.
    (blob,) = (it for it in (shop.folder / "paid/acme").iterdir() if it.read_bytes() == two)
    blob.write_bytes(bytes(len(two)))
    assert "acme was not updated" in user("update", code=4).err
    assert guard(user.home, "acme").model.version == "1.0.0"
    blob.write_bytes(two)
    changed = user("update", "--json").json()["models"]
    assert changed == [{"key": "acme", "version": "2.0.0", "version_before": "1.0.0"}]
    assert guard(user.home, "acme").weights.model.path.read_bytes() == two

    with pytest.raises(SystemExit):  # It is stopped between its switch and its message.
        Packages(user.home, SILENT).rollback("acme", sys.exit)
    assert "nothing is swapped" in user("rollback", "acme").err
    assert "goes forward, from acme 1.0.0" in user("rollback", "acme").err
    assert "back to 1.0.0" in user("rollback", "acme").out
    assert guard(user.home, "acme").weights.model.path == first.path
    update(user)

    shop.sell("acme", "3.0.0", files[2])
    with Popen([sys.executable, "-uc", HOLD, first.path], stdin=PIPE, stdout=PIPE) as holder:
        holder.stdout.readline()
        update(user)
        assert sorted(kept(user, "acme")) == sorted([one, two, three])
        holder.communicate(b"\n")
    update(user)
    assert sorted(kept(user, "acme")) == sorted([two, three])

    shop.publish("model", "withdraw", "acme", "3.0.0")
    assert "acme 3.0.0 is withdrawn" in user("update", "--check").out
    assert "withdrawn acme 3.0.0" in user("run", "acme", "Hello", code=6).err
    assert "withdrawn acme 3.0.0" in user("doctor", code=1).out
    update(user)
    assert (guard(user.home, "acme").model.version, kept(user, "acme")) == ("2.0.0", [two])
    with pytest.raises(UnavailableError, match="no earlier version"):
        Packages(user.home, SILENT).rollback("acme")

    assert user("remove", "acme", "--json").json()["freed_bytes"] == len(two)
    shop.sell("acme", "4.0.0", files[3])
    assert (update(user), kept(user, "acme")) == (([], []), [])
    assert pull(user, "acme").path.read_bytes() == four


def test_a_private_model_needs_a_licence_that_names_it_even_from_a_folder(shop, tmp_path):
    file = shop.variant("secret")
    shop.sell("secret", "1.0.0", file)
    for folder in (None, shop.folder / "paid"):
        with pytest.raises(NotActivatedError):
            pull(shop.customer(tmp_path / "nobody"), "secret", folder=folder)
    other = shop.customer(tmp_path / "other", "all")
    for folder in (None, shop.folder / "paid"):
        with pytest.raises(NotAllowedError):
            pull(other, "secret", folder=folder)
    other("import", "mine", file)
    with pytest.raises(NotAllowedError):
        guard(other.home, "mine")
    assert file.read_bytes() not in [path.read_bytes() for path in shop.release.iterdir()]


def test_an_account_that_cannot_change_the_data_folder_gets_the_version_in_use(shop, tmp_path):
    one = shop.variant("one")
    shop.sell("common", "1.0.0", one, private=False)
    user = shop.customer(tmp_path / "user", "all")
    pull(user, "common")
    shop.sell("common", "2.0.0", shop.variant("two"), private=False)
    user("update", "--check")
    # Permissions would not stop root, but a lock that can't be opened stops everyone.
    (user.home.data / ".lock").unlink(missing_ok=True)
    (user.home.data / ".lock").mkdir()
    user("remove", "common")
    assert pull(user, "common").path.read_bytes() == one.read_bytes()
    assert guard(user.home, "common").model.version == "1.0.0"


def test_a_model_needs_the_oldest_engine_that_runs_it(shop, tmp_path, monkeypatch):
    publisher = Publisher(shutil.copytree(shop.state, tmp_path / "state"))
    (first,) = publisher.index.packs
    folder = Store(shop.customer(tmp_path / "user").home.data).require().path
    (folder / MANIFEST_NAME).unlink()
    publisher.pack(folder, replace(first.pack, version="1.1.0"), "later", first.requires)
    monkeypatch.setattr(
        models, "try_model", lambda engine, *_: "Too old." if engine.name == first.sha256 else None
    )

    def add(min_engine):
        paths = [tiny_qwen.dense().gguf()]
        new = NewModel(key="new", version="1.0.0", paths=paths, min_engine=min_engine)
        return add_model(publisher, shop.cli.home, new, SILENT)[0].min_engine

    assert add(None) == "1.1.0"
    with pytest.raises(InputError, match=r"does not run on engine 1\.0\.0"):
        add("1.0.0")


def test_chat_refuses_alike_with_and_without_a_server_that_has_the_model(shop, tmp_path):
    shop.sell("lent", "1.0.0", shop.variant("lent"))
    user = shop.customer(tmp_path / "user", "lent")
    pull(user, "lent")
    ask = ("chat", "lent", "Hi", "--max-tokens", 2)
    state = ("--state", shop.folder / "service")
    licensee = Licensee.of(user.home, Store(user.home.data).require())
    licence = licensee.records.standing().require().licence_id

    def cover(models):
        shop.cli("licensing", "amend", licence, *state, "--models", models)
        licensee.try_renewal(licensee.records.standing(), 120)

    def refusal(code):
        shared, own = user(*ask, code=code), user(*ask, "--threads", 1, code=code)
        assert (shared.out, shared.err) == ("", own.err)
        return own.err

    with serving(user, "--context", 512):
        assert "The running server answers" in user(*ask, "--debug").err
        cover("all")
        assert "does not cover lent" in refusal(74)
        cover("lent")
        assert "The running server answers" in user(*ask, "--debug").err
        shop.publish("model", "withdraw", "lent", "1.0.0")
        user("update", "--check")
        assert "withdrawn lent 1.0.0" in refusal(6)


def test_a_public_split_model_with_two_types_fits_before_its_download(shop, tmp_path):
    folder = tmp_path / "mes poids é"
    folder.mkdir()
    rewrite(tiny_qwen.dense(any_token=True).gguf(), folder / "secret-run-7.gguf", parts=3)
    shutil.copy(tiny_qwen.dense(any_token=True).gguf("f16"), folder)
    add = ("model", "add", "Open", folder, "--version", "1.0.0", "--name", "Open Chat", "--public")
    assert sorted(shop.publish(*add, "--json").json()["types"]) == ["f16", "q8_0"]
    before = shop.cli("fit", next(folder.glob("*00001*")), "--json").json()
    shutil.rmtree(folder)
    shop.publish("release")
    rows = shop.publish("model", "list", "--json").json()
    assert [it["state"] for it in rows if it["key"] == "open"] == ["released"]

    user = shop.customer(tmp_path / "user", "all")
    user_fit = user("fit", "open chat", "--json").json()
    assert (user_fit["weights"], user_fit["kv_cache"]) == (before["weights"], before["kv_cache"])
    user("pull", "open")
    user("run", "open", "Hello", "--tokens", 2, "--ignore-eos", "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out/run.json").read_text())["generated_tokens"] == 2
    shown = user("show", "open", "--json").json()
    assert (shown["version"], shown["private"], shown["types"]) == ("1.0.0", False, ["q8_0"])

    flip_a_bit(Path(shown["files"][2]["path"]))
    with pytest.raises(IntegrityError, match="does not match the signed catalogue"):
        guard(user.home, "open")
    pull(user, "open", folder=shop.release)
    guard(user.home, "open")

    installed = Store(user.home.data).require()
    catalogue = installed.catalogue(installed.slot("open").current)
    flip_a_bit(catalogue)
    assert "veizik repair" in user("run", "open", "Hello", code=4).err
    assert str(catalogue) in user("verify", code=4).err
    user("repair")
    user("verify")


def test_a_damaged_catalogue_stops_only_its_model_and_frees_no_private_weights(shop, tmp_path):
    paid = tmp_path / "paid.gguf"
    paid.write_bytes(tiny_qwen.dense().gguf().read_bytes() + bytes(32 * 77))
    shop.sell("costly", "1.0.0", paid)
    user = shop.customer(tmp_path / "user", "all")
    user("import", "copy", paid)
    user("import", "mine", tiny_qwen.dense(any_token=True).gguf())
    installed = Store(user.home.data).require()
    flip_a_bit(installed.catalogue(installed.slot("costly").in_use))
    guard(user.home, "mine")
    assert "costly is left out" in user("models").err
    with pytest.raises(IntegrityError, match="catalogue of costly"):
        guard(user.home, "costly")
    with pytest.raises(NotAllowedError, match="does not cover costly"):
        guard(user.home, "copy")


def test_a_checkpoint_is_converted_with_its_projector(shop, tmp_path):
    shop.sell("seer", "1.0.0", tiny_qwen.moe().checkpoint, private=False)
    user = shop.customer(tmp_path / "user", "seer")
    pull(user, "seer")
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    user("run", "seer", "What is this?", "--image", tmp_path / "a.png", "--tokens", 1)


@pytest.mark.parametrize(("key", "kind"), [(EMBEDDER, "embedding"), (RERANKER, "rerank")])
def test_a_models_kind_comes_from_its_file(shop, world, tmp_path, key, kind):
    weights = pull(world.new_user(tmp_path / "source"), key).path
    shop.sell(kind, "1.0.0", weights, private=False)
    user = shop.customer(tmp_path / "user")
    assert pull(user, kind).path.read_bytes() == weights.read_bytes()
    assert find_model(check_engine(user.home).catalogue.models, kind).kind == kind


def test_what_cannot_run_or_takes_another_name_is_not_signed(shop):
    good = tiny_qwen.dense().gguf()
    broken = shop.folder / "broken.gguf"
    broken.write_bytes(good.read_bytes().replace(b"qwen35", b"qwen99"))
    with pytest.raises(InputError, match=r"(?s)does not run on engine 1\.0\.0.*qwen99"):
        shop.sell("broken", "1.0.0", broken)
    for key in ("all", "a/b", "smollm2_135m"):
        with pytest.raises(UsageError):
            shop.sell(key, "1.0.0", good)
    with pytest.raises(UsageError, match="more than one model"):
        shop.sell("broken", "1.0.0", good, tiny_qwen.moe().gguf())
    assert not [entry for entry in shop.publisher.models.entries() if entry.key == "broken"]


def test_a_catalogue_model_is_pulled_from_a_folder_with_no_hub(shop, tmp_path):
    user, drive = shop.customer(tmp_path / "user"), tmp_path / "drive"
    drive.mkdir()
    offline = {"HF_HUB_CACHE": tmp_path / "hf", "HF_HUB_OFFLINE": "1"}
    command = ("pull", "qwen35_0p8b", "--mode", "quality", "--from", drive, "--json")
    assert "has no copy of" in user(*command, env=offline, code=3).err
    shutil.copy(shop.variant("same size"), drive / "a.gguf")
    user(*command, env=offline, code=4)
    shutil.copy(tiny_qwen.dense().gguf(), drive / "b.gguf")
    pulled = Path(user(*command, env=offline).json()["path"])
    assert pulled.read_bytes() == (drive / "b.gguf").read_bytes()


def test_a_vendor_turns_imports_off(shop, tmp_path):
    shop.publish("amend", "--no-imports")
    try:
        shop.customer(tmp_path / "user")("import", "mine", tiny_qwen.dense().gguf(), code=74)
    finally:
        shop.publisher.amend(allow_import=True)
