"""Runs a command in a fork of a process that has made its imports already.

The fork takes the caller's arguments, environment, folder and standard streams, gets its signals,
and dies with it. Each side deals only with a process that has exactly its own rights.
"""

import fcntl
import marshal
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from veizik_base.platform.linux.sockets import own_peer

CAN_FORK = True
_ANSWER_SECONDS = 1
_RIGHTS = (b"Uid", b"Gid", b"Groups", b"Cap", b"NoNewPrivs", b"Seccomp", b"Cpus_allowed:")
_NAMESPACES = ("ns/mnt", "ns/net", "ns/pid", "ns/user", "root")
_callers_parent: list[int] = []


def parent_id() -> int:
    """Return the process that started this command, which for a fork is not its own parent."""
    return _callers_parent[0] if _callers_parent else os.getppid()


def hand_over(name: str) -> int | None:
    """Have the standby of that name run this command. Return its exit code, or None if it can't."""
    streams = (sys.stdin, sys.stdout, sys.stderr)
    with socket.socket(socket.AF_UNIX) as channel:
        try:
            channel.settimeout(_ANSWER_SECONDS)
            channel.connect(f"\0{name}")
            if not (all(streams) and _is_equal(channel)):
                return None
            fork = int(channel.recv(32))
            folder = os.open(".", os.O_PATH)
        except (OSError, ValueError):
            return None
        channel.settimeout(None)
        _pass_signals_to(fork)
        os.umask(mask := os.umask(0))
        codecs = [(stream.encoding, stream.errors) for stream in streams]
        socket.send_fds(channel, [b"."], [0, 1, 2, folder])
        channel.sendall(marshal.dumps((sys.argv, dict(os.environ), codecs, mask, os.getppid())))
        code = channel.makefile("rb").read()  # It ends when the fork does.
    return code[0] if code else 128 + signal.SIGKILL


def stand_by(name: str, prepare: Callable[[], Callable[[], object]]) -> None:
    """Leave a process that runs what `prepare` returns for each caller, until stdin closes."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(f"\0{name}")
        except OSError:  # There is one already.
            return
        if os.fork():
            return
        listener.listen()  # Callers take the process that listens for their peer.
        command = prepare()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            channel, _ = listener.accept()
            if _is_equal(channel) and not os.fork():
                break
            channel.close()
        else:
            return
    _become_caller(channel)
    reply = channel.detach()  # It stays open until the process has ended.
    try:
        command()
    except SystemExit as end:
        os.write(reply, bytes([int(end.code or 0)]))


def _is_equal(channel: socket.socket) -> bool:
    """Return whether the other end is this account's, in the same container and sandbox."""

    def rights(process: Path) -> list[object]:
        status = (process / "status").read_bytes().splitlines()
        places = [(it.st_dev, it.st_ino) for it in ((process / n).stat() for n in _NAMESPACES)]
        found: list[object] = [*places, *(line for line in status if line.startswith(_RIGHTS))]
        with suppress(OSError):  # There may be no security module.
            found.append((process / "attr/current").read_bytes())
        return found

    with suppress(OSError):
        return rights(Path(f"/proc/{own_peer(channel)}")) == rights(Path("/proc/self"))
    return False


def _pass_signals_to(fork: int) -> None:
    def send(number: int, frame: object = None) -> None:
        with suppress(ProcessLookupError):
            os.kill(fork, number)

    def suspend(number: int, frame: object) -> None:
        send(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        send(signal.SIGCONT)

    for number, handler in (signal.SIGINT, send), (signal.SIGTERM, send), (signal.SIGTSTP, suspend):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handler)


def _become_caller(channel: socket.socket) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    channel.sendall(b"%d" % os.getpid())
    *streams, folder = socket.recv_fds(channel, 1, 4)[1]
    sys.argv, environment, codecs, mask, parent = marshal.load(channel.makefile("rb"))
    # The caller sends nothing more, so the socket's next event is that the caller has gone.
    fcntl.fcntl(channel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(channel, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(channel, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([channel], [], [], 0)[0]:
        sys.exit(1)
    _callers_parent.append(parent)
    os.environ.clear()
    os.environ.update(environment)
    os.umask(mask)
    os.fchdir(folder)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(streams[number], number)
        os.close(streams[number])
        (encoding, errors), mode = codecs[number], "w" if number else "r"
        opened = open(number, mode, encoding=encoding, errors=errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, opened)
