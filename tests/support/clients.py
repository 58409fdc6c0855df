"""Real clients, made from this checkout with the runtime in the shared build cache."""

import tarfile
from pathlib import Path

from tests.support.cli import SHARED_CACHE, Cli
from veizik.vendor.client import build_client
from veizik_base.platform.machine import platform_name


def sign_client(publisher, version="1.0.0", source=None):
    """Sign a client for this machine, to wait for the next release. Return its archive's path."""
    entry = build_client(publisher, SHARED_CACHE, version, platform_name(), source and str(source))
    return publisher.packs.path(entry.pack)


def unpack_client(archive, folder):
    """Unpack an archive as the install script does, and return the launcher's path."""
    with tarfile.open(archive) as files:
        files.extractall(folder)
    return Path(folder, "bin", "veizik")


def through(launcher, cli):
    """Return `cli` with the same home, but running a client."""
    return Cli(cli.folder, dict(cli.extra_env), str(launcher))
