"""`install.sh`, with a made-up client that prints what it is handed. The manual runs a real one."""

import os
import shutil
import subprocess

import pytest

from tests.installer.vendor import SCRIPT_TOOLS
from tests.support.damage import flip_a_bit
from tests.support.needs import unavailable
from veizik_base.platform.machine import platform_name

ODD_NAME = "A'c\\'me $(echo x) `id` \"@source@\" %s ‘é’ “\\"


class Machine:
    """Runs the script with only a few tools, and checks that it leaves no temporary file."""

    def __init__(self, folder):
        self.bin, self.temporary = folder / "bin", folder / "temporary files"
        self.bin.mkdir()
        self.temporary.mkdir()
        self.add(*SCRIPT_TOOLS)

    def add(self, *tools):
        for tool in tools:
            found = shutil.which(tool) or unavailable(f"{tool} is not installed")
            (self.bin / tool).symlink_to(found)

    def __call__(self, *command, piped="", code=0, cwd=None):
        env = {"PATH": str(self.bin), "TMPDIR": str(self.temporary)}
        env["VEIZIK_GITHUB_URL"] = os.environ.get("VEIZIK_GITHUB_URL", "")
        done = subprocess.run(
            command, input=piped, env=env, cwd=cwd, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == code, done.stderr
        assert not list(self.temporary.iterdir())
        assert not (code and done.stdout), "the client was started"
        return done


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def script(vendor):
    vendor.pack_client("1.0.0")
    vendor.release("1.0.0")
    return vendor.release_folder / "install.sh"


def handed(done):
    """Return the client's version, and its arguments after the archive."""
    version, command, option, archive, *rest = done.stdout.splitlines()
    assert (command, option) == ("install-client", "--archive") and archive.endswith(".tar.gz")
    return version, *rest


def test_script_in_a_folder_installs_from_that_folder(vendor, script, machine, tmp_path):
    vendor.publisher.amend(mirror="http://127.0.0.1:1")
    moved = vendor.release_folder.rename(tmp_path / "clé USB")
    done = machine("sh", "clé USB/install.sh", "--prefix", "my tools", cwd=tmp_path)
    assert handed(done) == ("1.0.0", "--source", str(moved), "--prefix", "my tools")


@pytest.mark.parametrize("tool", ["curl", "wget"])
def test_piped_script_fetches_from_the_mirror(vendor, script, mirror, machine, tool):
    assert "--source ADDRESS" in machine("sh", piped=script.read_text(), code=2).stderr
    given = ("sh", "-s", "--", "--source", mirror.url)
    assert "curl or wget" in machine(*given, piped=script.read_text(), code=1).stderr
    machine.add(tool)
    vendor.publisher.amend(mirror=mirror.url)
    done = machine("sh", piped=script.read_text(), cwd=vendor.release_folder)
    assert handed(done) == ("1.0.0", "--source", mirror.url)
    next(vendor.release_folder.glob("*.tar.gz")).unlink()
    assert "could not be fetched" in machine("sh", piped=script.read_text(), code=6).stderr


def test_latest_github_release_always_has_the_script(vendor, github, machine):
    machine.add("curl")
    address = f"{github.env['VEIZIK_GITHUB_URL']}/{github.source.removeprefix('github:')}"
    line = f"curl -fsSL {address}/releases/latest/download/install.sh | sh"
    vendor.pack_client("1.0.0")
    vendor.release("1.0.0", to=github.source)
    assert handed(machine("sh", "-c", line)) == ("1.0.0", "--source", github.source)
    vendor.pack_client("1.1.0")
    vendor.publisher.release()
    vendor.release("1.1.0", to=github.source)
    vendor.online_copy().refresh()
    assert handed(machine("sh", "-c", line))[0] == "1.1.0"
    vendor.publisher.withdraw_client("1.1.0")
    assert handed(machine("sh", "-c", line))[0] == "1.0.0"


def test_only_the_newest_stable_client_of_each_platform_is_named(vendor, script, machine):
    other = vendor.pack_client("1.0.0", "linux-other")
    vendor.release()
    beta = vendor.pack_client("1.10.0")
    vendor.publisher.release(channel="beta")
    text = script.read_text()
    assert vendor.root in text and other.sha256 in text and beta.sha256 not in text
    vendor.publisher.refresh()
    assert script.read_text() == text
    vendor.publisher.promote_client("1.10.0")
    assert handed(machine("sh", script))[0] == "1.10.0"
    vendor.pack_client("1.2.0", "linux-other")
    vendor.release()
    for version in ("1.10.0", "1.0.0"):
        vendor.publisher.withdraw_client(version)
    assert f"no veizik for {platform_name()}" in machine("sh", script, code=6).stderr
    vendor.publisher.withdraw_client("1.2.0")
    assert not script.exists()


def test_vendors_own_script_is_never_lost(vendor):
    vendor.release("1.0.0")
    (vendor.release_folder / "install.sh").write_text("mine")
    vendor.publisher.refresh()
    vendor.pack_client("1.0.0")
    vendor.release()
    vendor.publisher.refresh()
    assert (vendor.release_folder / "install.sh.old").read_text() == "mine"


def test_a_password_in_the_source_is_refused_and_not_shown(script, machine):
    done = machine("sh", script, "--source", "https://jo:hunter2@127.0.0.1:1/x", code=2)
    assert "~/.netrc" in done.stderr and "hunter2" not in done.stderr


def test_changed_archive_is_refused(vendor, script, machine):
    flip_a_bit(next(vendor.release_folder.glob("*.tar.gz")))
    assert "does not have the digest" in machine("sh", script, code=4).stderr


def test_client_of_another_root_is_refused(vendor, machine):
    vendor.root = "0" * 64
    vendor.pack_client("1.0.0")
    vendor.release()
    done = machine("sh", vendor.release_folder / "install.sh", code=4)
    assert "another publisher" in done.stderr


def test_script_that_was_cut_short_does_nothing(script):
    whole, cut = script.read_text().rstrip(), script.with_name("cut.sh")
    for end in [*range(0, len(whole), 97), len(whole) - 1]:
        cut.write_text(whole[:end])
        done = subprocess.run(["sh", cut], capture_output=True, text=True, timeout=60)
        assert not done.stdout and "Fetching" not in done.stderr


@pytest.mark.parametrize("arguments", [["--prefix"], ["--prefix="], ["-x"], ["--source", "/none"]])
def test_wrong_options_are_refused(script, machine, arguments):
    assert machine("sh", script, *arguments, code=2).stderr.startswith("error: ")


@pytest.mark.parametrize(("options", "words"), [("noexec", "noexec"), ("size=64k", "too full")])
def test_unusable_temporary_folder_is_named(script, machine, options, words):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True, timeout=60).returncode:
        unavailable("This account may not make a mount namespace")
    machine.add("unshare", "mount")
    inside = f'mount -t tmpfs -o {options} none "$TMPDIR" && sh "$0"'
    said = machine("unshare", "-rm", "sh", "-c", inside, script, code=1).stderr
    assert words in said and "Set TMPDIR" in said


def test_vendors_text_stays_text_and_shellcheck_passes(vendor, script, machine):
    machine.add("shellcheck")
    vendor.publisher.amend(product_name=ODD_NAME, mirror="https://example.com/$HOME/it's")
    assert f"Fetching {ODD_NAME} from" in machine("sh", script).stderr
    checked = subprocess.run(["shellcheck", script], capture_output=True, text=True, timeout=60)
    assert checked.returncode == 0, checked.stdout
