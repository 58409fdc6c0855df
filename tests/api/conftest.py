from types import SimpleNamespace

import pytest

from tests.licensing.conftest import no_system_keyring  # noqa: F401
from tests.support import tiny_qwen
from tests.support.daemon import Daemon
from veizik.vendor.models import NewModel, add_model
from veizik_base.report import SILENT
from veizik_installer.publish import Publisher
from veizik_installer.store import Store


@pytest.fixture(scope="module")
def vendor(world, tmp_path_factory):
    """A release with the real engine and the random model `acme`, and its licence service."""
    folder = tmp_path_factory.mktemp("vendor")
    home = world.new_user(folder / "vendor").home
    publisher, release = Publisher(home.embedded / "publisher"), home.embedded / "release"

    def sell(key, version, **options):
        """Release the tiny model with bytes that no other version has."""
        path = folder / f"{key}-{version}.gguf"
        path.write_bytes(tiny_qwen.dense().gguf().read_bytes()[:-8] + path.stem[-8:].encode())
        add_model(
            publisher, home, NewModel(key=key, version=version, paths=(path,), **options), SILENT
        )
        publisher.release(release)

    with Daemon(folder) as daemon:
        publisher.amend(daemon.url, daemon.authority, release)
        sell("acme", "1.0.0", private=False)
        root = Store(home.data).origin().root_sha256
        yield SimpleNamespace(
            daemon=daemon, publisher=publisher, release=release, root=root, sell=sell
        )
