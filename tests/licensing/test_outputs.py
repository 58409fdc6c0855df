"""Output paths that are links, devices or can't be written."""

import json
import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from veizik_base.errors import MachineError
from veizik_base.files import write_output


@pytest.fixture
def stdout_link(tmp_path):
    """Stands for /dev/stdout, which a faulty command run by root would destroy."""
    (tmp_path / "stdout").symlink_to("/proc/self/fd/1")
    return tmp_path / "stdout"


def test_a_link_stays_and_its_target_is_written(tmp_path):
    (tmp_path / "link").symlink_to("folder/target")
    for data in (b"made", b"replaced"):
        write_output(tmp_path / "link", data)
        assert (tmp_path / "folder/target").read_bytes() == data
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(MachineError, match="symbolic links"):
        write_output(tmp_path / "loop", b"")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "loop").is_symlink()


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_output(tmp_path / "pipe", b"text")
        assert reader.read() == b"text"
    assert (tmp_path / "pipe").is_fifo()


def test_a_request_a_lease_and_a_backup_go_to_stdout_alone(simple, cli, tmp_path, stdout_link):
    key, user, request = simple.issue(), simple.user(), tmp_path / "request"
    request.write_text(user("activate", "--offline-request", stdout_link).out)
    options = ("--state", simple.state, "--output", stdout_link)
    answer = cli("licensing", "offline", *options, "--key", key, request, "--json")
    assert json.loads(answer.err)["device_id"]
    (tmp_path / "lease").write_text(answer.out)
    user("activate", "--offline-lease", tmp_path / "lease")

    with (tmp_path / "saved").open("wb") as file:
        inode = os.fstat(file.fileno()).st_ino
        with cli.start("licensing", "backup", *options, stdout=file, stderr=subprocess.PIPE) as run:
            assert b"1 licence, 1 device" in run.communicate()[1]
    assert (tmp_path / "saved").stat().st_ino == inode
    with closing(sqlite3.connect(tmp_path / "saved")) as saved:
        assert saved.execute("SELECT count(*) FROM devices").fetchone() == (1,)
    assert stdout_link.is_symlink()


def test_a_lease_that_cannot_be_written_takes_no_seat(simple, cli, tmp_path):
    key, request = simple.issue(), tmp_path / "request"
    simple.machine().device.write_request(request)
    offline = ("licensing", "offline", "--state", simple.state, "--key", key, request, "--output")
    assert "Not a directory" in cli(*offline, request / "lease", code=1).err
    assert "own file" in cli(*offline, simple.state / "keys/signing.json", code=2).err
    reader, writer = os.pipe()
    os.close(reader)
    with cli.start(*offline, Path("/proc/self/fd/1"), stdout=writer) as unread:
        os.close(writer)
        assert b"Broken pipe" in unread.communicate()[1]
    assert simple.devices(key) == {}
