"""Starts a confined child, and reads in /proc how it fares."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from veizik_base.platform.access import Access
from veizik_base.platform.linux.open_files import path_of
from veizik_base.platform.linux.processes import die_with_parent
from veizik_base.platform.linux.sandbox import confining

ILLEGAL_INSTRUCTION = -signal.SIGILL
_MAX_BASE_BYTES = 60  # A Unix socket's whole path has about 100 bytes.
_FIND_THE_SENDER = "Find what sent the signal, such as a job's time limit, and try again."
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGSEGV, signal.SIGSYS)
# llama-server's handler for these signals can deadlock, and its health route then still answers.
_BLOCKED = (signal.SIGINT, signal.SIGTERM)


def temporary_folders() -> list[str]:
    """Return the places whose paths are short enough for a socket, those that last first."""
    emptied_at_logout = tuple(filter(None, (os.environ.get("XDG_RUNTIME_DIR"), "/dev/shm")))
    bases = (os.environ.get("TMPDIR", ""), "/tmp", *emptied_at_logout)
    return [
        base
        for base in sorted(bases, key=lambda base: base.startswith(emptied_at_logout))
        # The engine reads a comma in an address as a separator.
        if base.startswith("/") and len(os.fsencode(base)) <= _MAX_BASE_BYTES and "," not in base
    ]


def variables(folder: Path) -> dict[str, str]:
    # Without XDG_RUNTIME_DIR, Mesa writes in /tmp, and crashes if it may not.
    places = ("HOME", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR", "TMPDIR", "PATH")
    return {**dict.fromkeys(places, str(folder)), "LC_ALL": "C.UTF-8"}


def spawn(
    command: Sequence[str],
    environment: Mapping[str, str],
    folder: Path,
    given: Sequence[int],
    access: Access | None,
) -> subprocess.Popen[bytes]:
    signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)  # The child inherits this.
    with ExitStack() as stack:
        steps = [die_with_parent(signal.SIGKILL)]
        if access:
            readable = (*access.readable, *map(path_of, given))
            whole = replace(access, readable=readable, writable=(*access.writable, folder))
            steps.append(stack.enter_context(confining(whole)))
        return subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=given,
            process_group=0,  # Ctrl-C is for the parent to interpret.
            preexec_fn=lambda: [step() for step in steps],
        )


def explain_end(code: int, doing: str, last_words: str) -> tuple[str, str]:
    """Return a message and a hint for an exit code. Either is empty if the code tells nothing."""
    if code == -signal.SIGKILL:
        return (
            f"The engine was killed while {doing}, by SIGKILL, most likely for want of memory.",
            "Try a smaller --context or `--mode low-memory`; `veizik fit` shows what fits.",
        )
    if code >= 0:
        return "", ""
    name = next((each.name for each in signal.Signals if each == -code), "a signal")
    # The engine logs a reason before it aborts. Any other signal comes without one.
    return (
        f"The engine was ended by {name} ({signal.strsignal(-code)}) while {doing}."
        f"{last_words if -code == signal.SIGABRT else ''}",
        "" if -code in _CRASHES else _FIND_THE_SENDER,
    )


def held_signal(pid: int) -> signal.Signals | None:
    """Return a signal that was sent to the child, and that it is kept from getting."""
    pending = int(_status(pid, "ShdPnd:"), 16)
    return next((each for each in _BLOCKED if pending >> (each - 1) & 1), None)


def peak_memory(pid: int) -> int:
    return int(_status(pid, "VmHWM:")) * 1024


def private_memory(pid: int) -> int:
    return (int(_status(pid, "RssAnon:")) + int(_status(pid, "RssShmem:"))) * 1024


def work_counters(pid: int) -> list[bytes]:
    """Return values that change whenever a process computes, reads, writes or maps in a page."""
    counters: list[bytes] = []
    with suppress(OSError):
        status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        faults_and_times, resident_pages = status[7:13], status[21]
        counters += [*faults_and_times, resident_pages]
        counters.append(Path(f"/proc/{pid}/io").read_bytes())
    return counters


def _status(pid: int, name: str) -> str:
    """Return a number from a process's status, which is "0" once the process has ended."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith(name):
                return line.split()[1]
    return "0"
