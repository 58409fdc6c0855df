"""Root installs a client for every account, with a umask of 077, and alone changes it."""

from tests.installer.vendor import Vendor
from tests.site.steps import POLICY, SYSTEM
from tests.support import machines
from tests.support.stand_in_client import client_id, sign_client, sign_engine


def test_root_updates_the_client_that_the_accounts_and_the_timer_run(tmp_path):
    with machines.running(tmp_path) as machine:
        vendor, staged = Vendor(tmp_path / "vendor"), tmp_path / "client"
        sign_client(vendor.publisher, staged, "1.0.0")
        sign_engine(vendor.publisher, tmp_path / "engine", "1.0.0")
        vendor.release()
        archive = vendor.release_folder / client_id("1.0.0").file_name
        options = ("--archive", archive, "--source", vendor.release_folder, "--system")
        script = ("install-client", *options, "--prefix", "/run/prefix")
        unpacked = machine.account("root", staged / "bin/veizik")
        machine.write(POLICY, f'root_sha256 = "{"0" * 64}"')
        assert "requires root_sha256" in unpacked(*script, code=74).err
        machine.path(POLICY).unlink()
        unpacked(*script)
        root, alice = (machine.account(it, "/run/prefix/bin/veizik") for it in ("root", "alice"))
        assert "Root will run" not in root("install", "--system").err
        command = f"{SYSTEM}/data/publishers/{vendor.root}/client/bin/veizik"
        unit = machine.path("/etc/systemd/system/veizik-renew.service").read_text()
        assert f'ExecStart="{command}" activate' in unit

        sign_client(vendor.publisher, staged, "1.1.0")
        vendor.release()
        for words in ("update", "rollback --client"):
            assert f"`sudo veizik {words} --system`" in alice(*words.split(), code=2).err
        root("update")
        assert alice("version", "--json").json()["client_version"] == "1.1.0"
        assert alice("verify", "--json").json()["client"]["ok"]
        root("uninstall", "--system")
        assert machine.shell(f"find /run/prefix {SYSTEM} -name veizik").out == ""
