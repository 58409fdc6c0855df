"""Starts a child in a job, which Windows ends when this process's handle to it closes."""

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import win32api
import win32con
import win32job

from veizik_base.platform.access import Access
from veizik_base.platform.windows.calls import os_errors

ILLEGAL_INSTRUCTION = 0xC000001D
_MISSING_DLL, _FIRST_CRASH = 0xC0000135, 0xC0000000


def temporary_folders() -> list[str]:
    return [tempfile.gettempdir()]


def variables(folder: Path) -> dict[str, str]:
    # The engine reads a config.ini under each of the last two.
    places = ("PATH", "TEMP", "TMP", "USERPROFILE", "LOCALAPPDATA", "APPDATA", "PROGRAMDATA")
    return {**dict.fromkeys(places, str(folder)), "SYSTEMROOT": win32api.GetWindowsDirectory()}


def spawn(
    command: Sequence[str],
    environment: Mapping[str, str],
    folder: Path,
    given: Sequence[int],
    access: Access | None,
) -> subprocess.Popen[bytes]:
    # The child inherits this. A missing DLL would otherwise open a dialogue box, and wait.
    win32api.SetErrorMode(win32con.SEM_FAILCRITICALERRORS)
    job = _new_job(confined=access is not None)
    process = subprocess.Popen(
        command,
        executable=command[0],  # Without this, the path may have only 260 characters.
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        # With no console, it does not get the user's Ctrl-C.
        creationflags=subprocess.DETACHED_PROCESS | win32con.CREATE_SUSPENDED,
    )
    try:
        with os_errors():
            handle = win32api.OpenProcess(win32con.PROCESS_ALL_ACCESS, False, process.pid)
            win32job.AssignProcessToJobObject(job, handle)
        psutil.Process(process.pid).resume()
    except BaseException:
        process.kill()
        raise
    vars(process)["job"] = job  # The handle must live as long as the process.
    return process


def _new_job(*, confined: bool) -> object:
    with os_errors():
        job, kind = win32job.CreateJobObject(None, ""), win32job.JobObjectExtendedLimitInformation
        limits = win32job.QueryInformationJobObject(job, kind)
        basic = limits["BasicLimitInformation"]
        basic["LimitFlags"] = (
            win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
            | win32job.JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION
            | win32job.JOB_OBJECT_LIMIT_ACTIVE_PROCESS * confined
        )
        basic["ActiveProcessLimit"] = int(confined)
        win32job.SetInformationJobObject(job, kind, limits)
        return job


def explain_end(code: int, doing: str, last_words: str) -> tuple[str, str]:
    if code == _MISSING_DLL:
        return "Windows lacks a DLL that the engine needs.", "Update the GPU's driver."
    if code >= _FIRST_CRASH:
        return f"The engine crashed while {doing}, with status {code:#X}.{last_words}", ""
    return "", ""


def held_signal(pid: int) -> None:
    return None


def peak_memory(pid: int) -> int:
    return _memory(pid, "peak_wset")


def private_memory(pid: int) -> int:
    return min(_memory(pid, "private"), _memory(pid, "wset"))


def work_counters(pid: int) -> object:
    with suppress(psutil.Error):
        return psutil.Process(pid).as_dict(["cpu_times", "io_counters", "memory_info"])
    return None


def _memory(pid: int, name: str) -> int:
    with suppress(psutil.Error):
        return int(getattr(psutil.Process(pid).memory_info(), name))
    return 0
