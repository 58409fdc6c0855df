"""`install.ps1` under PowerShell for Linux, with a made-up client that prints what it is handed."""

import os
import shutil
import subprocess

import pytest

from tests.installer.test_install_script import ODD_NAME
from tests.support.damage import flip_a_bit
from tests.support.needs import unavailable

WINDOWS = "windows-x86_64"


@pytest.fixture
def powershell(tmp_path):
    program = shutil.which("pwsh") or unavailable("PowerShell is not installed")
    (temporary := tmp_path / "temporary [files]").mkdir()

    def run(*arguments, code=0, cwd=None):
        env = {"TMPDIR": str(temporary), "HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        env |= {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
        command = [program, "-NoProfile", *arguments]
        done = subprocess.run(
            command, env=os.environ | env, cwd=cwd, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == code, done.stderr
        assert not list(temporary.glob("veizik*"))
        assert not (code and done.stdout), "the client was started"
        return done

    return run


@pytest.fixture
def script(vendor):
    vendor.pack_client("1.0.0", WINDOWS)
    vendor.release("1.0.0")
    return vendor.release_folder / "install.ps1"


def handed(done):
    version, command, option, archive, *rest = done.stdout.splitlines()
    assert (command, option) == ("install-client", "--archive") and archive.endswith(".zip")
    return version, *rest


def test_script_in_a_folder_installs_from_that_folder(vendor, script, powershell, tmp_path):
    assert not script.with_suffix(".sh").exists()
    moved = vendor.release_folder.rename(tmp_path / "clé [USB]")
    done = powershell("-File", moved / script.name, "-Prefix", "my tools", cwd=tmp_path)
    assert handed(done) == ("1.0.0", "--source", f"{moved}/.", "--prefix", f"{tmp_path}/my tools/.")
    flip_a_bit(next(moved.glob("*.zip")))
    assert "does not have the digest" in powershell("-File", moved / script.name, code=4).stderr


def test_piped_script_fetches_from_the_mirror_and_leaves_the_terminal_open(
    vendor, script, mirror, powershell
):
    line = f"irm {mirror.url}/install.ps1 | iex"
    done = powershell("-Command", f'{line}; "$LASTEXITCODE $ErrorActionPreference"')
    assert "-Source ADDRESS" in done.stderr and done.stdout == "2 Continue\n"
    vendor.publisher.amend(mirror=mirror.url, product_name=ODD_NAME)
    done = powershell("-Command", line)
    assert handed(done) == ("1.0.0", "--source", mirror.url)
    assert f"Fetching {ODD_NAME} from" in done.stderr and script.read_bytes().isascii()
    next(vendor.release_folder.glob("*.zip")).unlink()
    assert "could not be fetched" in powershell("-File", script, code=6).stderr


def test_one_github_release_serves_both_systems(vendor, github, powershell):
    address = f"{github.env['VEIZIK_GITHUB_URL']}/{github.source.removeprefix('github:')}"
    vendor.pack_client("1.0.0")
    vendor.pack_client("1.1.0", WINDOWS)
    vendor.release("1.0.0", to=github.source)
    assert set(vendor.publisher.scripts_at(github.source)) == {"install.sh", "install.ps1"}
    done = powershell("-Command", f"irm {address}/releases/latest/download/install.ps1 | iex")
    assert handed(done) == ("1.1.0", "--source", github.source)


def test_the_script_goes_with_the_last_client(vendor, script):
    vendor.publisher.withdraw_client("1.0.0")
    assert not script.exists()
