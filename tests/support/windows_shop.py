"""A vendor on Linux who sells a private model, and a customer under Wine who has bought it."""

import zipfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support import windows_engine, wine
from tests.support.cli import Cli
from tests.support.daemon import PASSWORD, daemon_process
from tests.support.hub import FakeHub

FOR_WINDOWS = ("--platform", wine.PLATFORM)


@dataclass
class Shop:
    folder: Path
    vendor: Cli
    key: str = ""

    def publish(self, *arguments, **options):
        return self.vendor("publish", *arguments, "--state", self.folder / "publisher", **options)

    def pack(self, version, *options):
        with FakeHub() as hub:
            self.publish("pack", "--version", version, *options, env=hub.env(self.folder))

    def pack_for_windows(self, version):
        archive = windows_engine.zip_of(self.folder / "engine")
        self.pack(
            version, *FOR_WINDOWS, "--archive", archive.path, "--archive-sha256", archive.sha256
        )

    def customer(self, machine, **variables):
        """Do what install.ps1 does, and return the command that it installs."""
        archive = min((self.folder / "out").glob("*client*.zip"))
        with zipfile.ZipFile(archive) as files:
            files.extractall(unpacked := self.folder / "unpacked")
        first = machine.program([unpacked / "bin/veizik.exe"], **variables)
        first("install-client", "--archive", archive, "--source", self.folder / "out")
        return machine.program([machine.local / "Programs/veizik/bin/veizik.exe"], **variables)

    def activate(self, customer):
        return customer("activate", "--key", self.key, "--password-stdin", stdin=f"{PASSWORD}\r\n")


@contextmanager
def selling(folder, weights):
    """Release an engine, a client and `weights` as the model acme."""
    shop, service = Shop(folder, Cli(folder / "vendor")), ("--state", folder / "service")
    windows_engine.lay_out(folder / "engine")
    shop.vendor("licensing", "init", *service)
    with daemon_process(folder / "service", "--weights", folder / "weights") as daemon:
        shop.publish("init", "--licence-service", daemon.url)
        shop.pack("1.0.0")  # Models are tried on this engine for Linux.
        shop.pack_for_windows("1.0.0")
        shop.publish("client", "--version", "1.0.0", *FOR_WINDOWS)
        shop.publish("model", "add", "acme", weights, "--version", "1.0.0")
        shop.publish("release", "--to", folder / "out", "--weights-to", folder / "weights")
        terms = ("--owner", "Jo", "--models", "all,acme", "--password-stdin", "--json")
        shop.key = shop.vendor("licensing", "issue", *service, *terms, stdin=PASSWORD).json()["key"]
        yield shop
