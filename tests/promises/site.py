"""A vendor and its customers in one folder, which any version of veizik can work on."""

import shlex
import shutil
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from tests.support.cli import SHARED_CACHE, Cli
from tests.support.daemon import PASSWORD, daemon_process

_ENGINE_BUILDS = "build-1"
_KEYRING = "[backend]\ndefault-keyring = file_keyring.Keyring\nkeyring-path = {}\n"
# A release compiles an engine of its own if today's recipe differs from the one that it had.
BUILD_SECONDS = 3600


class Site:
    def __init__(self, folder, version, hub):
        self.folder, self.version = folder, version
        self.values = {"site": folder}  # These fill the {placeholders} in a command line.
        self.reports = defaultdict(dict)  # Each user's latest JSON output of each command line.
        self.exit_codes = {}
        self._port = 0
        self._snapshot = folder.with_name("snapshot")
        self._env = hub.env(folder) | {
            "PYTHONPATH": "",
            "VEIZIK_CACHE": folder / "cache",
            "VEIZIK_KEY_PASSPHRASE": "a passphrase",
            "XDG_CONFIG_HOME": folder / "config",
        }
        keyring = folder / "config" / "python_keyring"
        keyring.mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("file_keyring.py"), keyring)
        (keyring / "keyringrc.cfg").write_text(_KEYRING.format(keyring))
        (folder / "cache").mkdir(parents=True)
        (SHARED_CACHE / _ENGINE_BUILDS).mkdir(parents=True, exist_ok=True)
        (folder / "cache" / _ENGINE_BUILDS).symlink_to(SHARED_CACHE / _ENGINE_BUILDS)

    def keep(self):
        shutil.copytree(self.folder, self._snapshot, symlinks=True)
        return self

    def restore(self):
        """Go back to the kept files. They hold absolute paths, so the copy goes where they were."""
        shutil.rmtree(self.folder)
        shutil.copytree(self._snapshot, self.folder, symlinks=True)
        return self

    def user(self, name, version=None):
        """The command in the home called `name`, by default of the version that made the site."""
        home = self.folder / name
        if not home.exists():
            home.mkdir()
            # One thread, since several crawl on a busy machine.
            (home / "config.toml").write_text("threads = 1\n")
        return User(self, name, Cli(home, self._env, (version or self.version).program))

    def account(self, machine, name, version):
        """The command of that version, run by one of a machine's accounts."""
        cli = machine.account(name, version.program)
        cli.extra_env = {key: self._env[key] for key in ("HF_ENDPOINT", "NO_PROXY", "no_proxy")}
        user = User(self, name, cli)
        user.reports = self.reports.pop(name)  # They are no part of the tour.
        return user

    @contextmanager
    def service(self, version=None, state="service"):
        """Run the licence service, always on the port that the publisher names. Yield a client."""
        program = (version or self.version).program
        weights = self.folder / "weights"
        options = ("--port", self._port, *(("--weights", weights) if weights.exists() else ()))
        with daemon_process(self.folder / state, *options, program=program) as process:
            self.values["url"], self._port = process.url, urlsplit(process.url).port
            headers = {"Authorization": f"Bearer {self.values['token']}"}
            with httpx.Client(
                base_url=process.url, headers=headers, timeout=120, trust_env=False
            ) as client:
                yield client


class User:
    """Runs command lines in the site's folder, with the licence's password on standard input."""

    def __init__(self, site, name, cli):
        self.site, self.cli, self.reports = site, cli, site.reports[name]

    def __call__(self, line, **options):
        options = {"stdin": PASSWORD, "timeout": BUILD_SECONDS, **options}
        return self.cli(*self._words(line), cwd=self.site.folder, **options)

    def json(self, line, **options):
        return self(f"{line} --json", **options).json()

    def start(self, line):
        return self.cli.start(*self._words(line), cwd=self.site.folder)

    def record(self, line, **options):
        self.reports[line] = self.json(line, **options)
        return self.reports[line]

    def record_failure(self, situation, line, **options):
        self.site.exit_codes[situation] = self(line, code=None, **options).code

    def _words(self, line):
        return [word.format_map(self.site.values) for word in shlex.split(line)]
