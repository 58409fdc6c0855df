"""A power cut can't be staged, so these tests watch the order of the real system calls."""

import os
from pathlib import Path

from veizik_base.files import write_atomically


def test_a_file_is_synced_before_its_rename_and_its_folder_after(tmp_path, monkeypatch):
    path = tmp_path / "record"
    path.write_bytes(b"old")
    real_fsync, synced = os.fsync, []

    def fsync(descriptor):
        target = Path(f"/proc/self/fd/{descriptor}")
        content = target.read_bytes() if target.is_file() else None
        synced.append({"inode": target.stat().st_ino, "holds": content, "live": path.read_bytes()})
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    write_atomically(path, b"new")
    assert synced == [
        {"inode": path.stat().st_ino, "holds": b"new", "live": b"old"},
        {"inode": tmp_path.stat().st_ino, "holds": None, "live": b"new"},
    ]
