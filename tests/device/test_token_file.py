"""Enrolling a machine with a token, by `activate` or by itself."""

import subprocess
import sys

import pytest

from tests.device.vendor import token_file
from tests.support.daemon import PASSWORD
from tests.support.needs import wait_for
from veizik.device.token_file import read_token
from veizik_base.errors import InputError, UsageError
from veizik_licensing.protocol import new_token

TOKEN = new_token(ephemeral=False)
START = (
    "from veizik.site import Site; from veizik_installer.store import Store;"
    "from veizik.device.lease import obtain_lease;"
    "h = Site.locate(); print(obtain_lease(h, Store(h.data).require(), ()).device_id)"
)


def start(user, token, script=START):
    """Pass the licence's part of the guard in a new process, and return the device's id."""
    env = user.env | {"VEIZIK_TOKEN_FILE": str(token)}
    return subprocess.check_output([sys.executable, "-c", script], env=env, timeout=120).strip()


@pytest.mark.parametrize(
    "saved",
    [
        TOKEN.encode(),
        f"\ufeff {TOKEN} \r\n\r\n".encode(),
        f"{TOKEN}\r\n".encode("utf-16"),
        f'# For the lab\n"{TOKEN}"\n'.encode(),
    ],
    ids=["bare", "Notepad", "PowerShell", "comment and quotes"],
)
def test_the_file_is_read_as_it_was_saved(tmp_path, saved):
    (tmp_path / "jeton d'été").write_bytes(saved)
    (tmp_path / "token").symlink_to("jeton d'été")  # as Kubernetes mounts a secret
    assert read_token(tmp_path / "token").text == TOKEN


@pytest.mark.parametrize(
    "text",
    ["", f"{TOKEN}\n{TOKEN}", TOKEN[:-1], f"T={TOKEN}", TOKEN * 999],
    ids=["empty", "two", "cut short", "assigned", "huge"],
)
def test_a_wrong_file_is_named_but_not_quoted(tmp_path, text):
    (tmp_path / "secret").write_text(text)
    with pytest.raises(InputError, match="secret") as refused:
        read_token(tmp_path / "secret")
    assert TOKEN[4:20] not in str(refused.value)


def test_a_token_in_place_of_a_path_is_not_repeated():
    with pytest.raises(UsageError) as refused:
        read_token(TOKEN)
    assert TOKEN[4:20] not in str(refused.value)


def test_activate_enrols_with_an_ordinary_token_only(simple):
    key, user = simple.issue(), simple.user()
    ephemeral = token_file(simple, key, "pods", ephemeral=True)
    assert "VEIZIK_TOKEN_FILE" in user("activate", "--token-file", ephemeral, code=2).err
    token = token_file(simple, key, "lab", uses=1)
    done = user("--debug", "activate", "--token-file", token, "--json")
    assert list(simple.devices(key)) == [done.json()["device_id"]]
    owner = ("--key", key, "--password-stdin", "--json")
    assert user("devices", *owner, stdin=PASSWORD).json()[0]["versions"]["engine"]
    stored = b"".join(path.read_bytes() for path in user.folder.rglob("*") if path.is_file())
    assert token.read_text() not in done.err + stored.decode()
    late = simple.user("late")("activate", env={"VEIZIK_TOKEN_FILE": token}, code=6)
    assert "no uses left" in late.err


def test_a_start_enrols_once_and_then_needs_no_token(simple):
    key, user = simple.issue(), simple.user()
    token = token_file(simple, key, "lab")
    device = start(user, token)
    assert list(simple.devices(key)) == [device.decode()]
    simple.stop()
    assert start(user, token) == device
    token.unlink()
    assert start(user, token) == device


def test_an_enrolled_start_imports_nothing_for_the_network(simple):
    key, user = simple.issue(), simple.user()
    token = token_file(simple, key, "lab")
    start(user, token)
    listing = f"{START}; import sys; print(*sys.modules)"
    imported = start(user, token, listing).decode().split()
    assert "veizik.device.enrolment" in imported
    assert not {"requests", "joserfc", "veizik.device.ephemeral"} & {*imported}


def test_a_seat_of_another_node_that_shares_tmpdir_is_left_alone(simple, tmp_path):
    key, user = simple.issue(seats=2), simple.user()
    token = token_file(simple, key, "jobs", ephemeral=True)
    user.extra_env["TMPDIR"] = scratch = tmp_path / "scratch"
    scratch.mkdir()
    # Its folder has no mark that this kernel can see, as over NFS.
    other = start(user, token, f"{START}; import os, sys; sys.stdout.flush(); os._exit(0)")
    (folder,) = scratch.iterdir()
    folder = folder.rename(scratch / "veizik-seat-00000000-elsewhere")
    start(user, token)
    assert list(simple.devices(key)) == [other.decode()]
    assert list(scratch.iterdir()) == [folder]


def test_each_process_with_an_ephemeral_token_has_an_id_and_leaves_nothing(simple, tmp_path):
    key, user = simple.issue(seats=2), simple.user()
    baked = start(user, token_file(simple, key, "lab"))
    token = token_file(simple, key, "jobs", ephemeral=True)
    user.extra_env["TMPDIR"] = scratch = tmp_path / "scratch"
    scratch.mkdir()
    assert len({baked, start(user, token), start(user, token)}) == 3
    assert list(simple.devices(key)) == [baked.decode()]
    assert list(scratch.iterdir()) == []


def test_any_process_renews_its_ephemeral_seat_until_it_ends(simple):
    key, user = simple.issue(lease="2s"), simple.user()
    env = user.env | {"VEIZIK_TOKEN_FILE": str(token_file(simple, key, "jobs", ephemeral=True))}
    command = [sys.executable, "-c", f"{START}; input()"]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE) as process:
        try:
            (device,) = wait_for(lambda: simple.devices(key), "the enrolment")
            simple.clock.now += 1
            wait_for(lambda: simple.devices(key)[device].last_seen == simple.clock.now, "a renewal")
            process.communicate(b"\n", timeout=60)
        finally:
            process.kill()
    assert simple.devices(key) == {}
