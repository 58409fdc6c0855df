"""A real client takes over an update, checks and repairs its files, and removes itself."""

import os
from pathlib import Path

from tests.installer.vendor import Vendor
from tests.support import stand_in_client
from tests.support.clients import sign_client, through
from tests.support.damage import flip_a_bit


def test_a_real_client_takes_over_mends_itself_and_leaves_nothing(cli, tmp_path):
    vendor, staged = Vendor(tmp_path / "vendor"), tmp_path / "staged"
    stand_in_client.sign_engine(vendor.publisher, tmp_path / "engine", "1.0.0")
    stand_in_client.sign_client(vendor.publisher, staged, "1.0.0", vendor.release_folder)
    vendor.release()
    archive = vendor.release_folder / stand_in_client.client_id("1.0.0").file_name
    options = ("--archive", archive, "--prefix", tmp_path)
    through(staged / "bin/veizik", cli)("install-client", *options)
    client = through(tmp_path / "bin/veizik", cli)
    client("install")

    sign_client(vendor.publisher, "1.1.0")
    vendor.release()
    folder = Path(client("update", "--json").json()["client"]["path"])
    assert client("version", "--json").json()["client_path"] == str(folder)
    assert client("verify", "--json").json()["client"]["ok"]
    flip_a_bit(next(folder.rglob("LICENSE*")))
    assert "changed: " in client("verify", code=4).err
    assert client("repair", "--json").json()["changed"]
    assert "Removed client 1.1.0, 1.0.0" in client("uninstall").out
    assert not os.path.lexists(client.program)
    assert not list(folder.parent.iterdir())
