"""Runs a child process that inherits no environment, dies with its parent, and can be confined."""

import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from veizik_base.errors import MachineError, explaining
from veizik_base.hints import Hint, NotInClient
from veizik_base.platform.accounts import close_to_others
from veizik_base.platform.files import forbids_programs
from veizik_base.platform.locks import claiming_abandoned, mark_in_use
from veizik_base.platform.open_files import link_all, open_in_use, path_of
from veizik_base.platform.sandbox import Access, offered

if sys.platform == "win32":
    from veizik_base.platform.windows import child as system
else:
    from veizik_base.platform.linux import child as system

_LOG = logging.getLogger(__name__)
_PREFIX = "veizik-engine-"
STALL_SECONDS = 120
_CHECK_SECONDS = 1
_EXIT_TIMEOUT_SECONDS = 30  # A process that is stuck in a driver outlasts even SIGKILL.
_CHECK_THE_MACHINE = "`veizik doctor` checks this machine, and `veizik verify` the files."


class Child:
    """A process in an empty private folder, which is also its HOME and its whole PATH.

    It is killed if it stalls, which means that for STALL_SECONDS it uses no processor time, reads
    and writes nothing, and `note_activity` is not called. SIGTERM and SIGINT never reach it: it is
    killed within a second when one is sent.

    With `access` it is confined to that, its folder and the files that it is given.
    """

    def __init__(self, access: Access | None = None) -> None:
        self._access = access
        self.sandbox = offered() if access else ()
        self.folder, self._folder_lock = _private_folder()
        self.log: deque[str] = deque(maxlen=40)
        self.ended = threading.Event()
        self.idle_seconds = 0.0
        self._process: subprocess.Popen[bytes] | None = None
        self._listener_error: Exception | None = None
        self._stalled = False
        self._sent: signal.Signals | None = None
        self._given: list[int] = []

    def give(self, files: Mapping[str, Path]) -> Path:
        """Open files for the process to inherit, and return its path to the first of them.

        The process finds the files side by side, under the names that are the keys of `files`.
        """
        folder, opened = self.folder / f"given-{len(self._given)}", {}
        with explaining(f"give {', '.join(files)} to the engine"):
            for name, path in files.items():
                self._given.append(open_in_use(path))
                opened[name] = path_of(self._given[-1])
            return link_all(folder, opened)

    def start(
        self,
        command: Sequence[str],
        settings: Mapping[str, str],
        on_line: Callable[[str], None] = lambda line: None,
    ) -> None:
        """Start the process. Another thread passes `on_line` each line, and "" at the end.

        If `on_line` raises, the process is killed, and `failure` raises that error.
        """
        environment = {**system.variables(self.folder), "GGML_NO_BACKTRACE": "1", **settings}
        _LOG.debug("Starting %s in %s.", shlex.join(command), self.folder)
        started = threading.Event()
        failures: list[OSError | subprocess.SubprocessError] = []

        def tell(line: str) -> None:
            try:
                on_line(line)
            except Exception as error:
                self._listener_error = self._listener_error or error
                assert self._process is not None
                self._process.kill()

        # Linux ties a child to the thread that started it, so this one lives as long as the child.
        def watch() -> None:
            try:
                process = self._process = system.spawn(
                    command, environment, self.folder, self._given, self._access
                )
            except (OSError, subprocess.SubprocessError) as failure:
                failures.append(failure)
                return
            finally:
                started.set()
            assert process.stdout is not None
            with process.stdout:
                for raw in process.stdout:
                    if line := raw.decode(errors="replace").rstrip():
                        self.log.append(line[:500])
                        self.note_activity()
                        tell(line)
            process.wait()
            self.ended.set()
            tell("")

        threading.Thread(target=watch, daemon=True).start()
        started.wait()
        if failures:
            raise _start_failure(command[0], failures[0]) from failures[0]
        threading.Thread(target=self._kill_if_due, args=(tell,), daemon=True).start()
        _remove_abandoned_folders(self.folder.parent)

    def note_activity(self) -> None:
        """Record a sign that the process is not stalled, such as an answer from it."""
        self.idle_seconds = 0

    def _kill_if_due(self, tell: Callable[[str], None]) -> None:
        # Checks are counted instead of time, so that time in which veizik was paused is left out.
        before: object = None
        while not self.ended.wait(_CHECK_SECONDS):
            now = system.work_counters(self.pid)
            self.idle_seconds = self.idle_seconds + _CHECK_SECONDS if now == before else 0
            before = now
            self._stalled = self.idle_seconds >= STALL_SECONDS
            self._sent = system.held_signal(self.pid)
            if self._stalled or self._sent:
                self.kill()
                tell("")

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    @property
    def exit_code(self) -> int | None:
        return self._process.returncode if self._process else None

    def peak_memory(self) -> int | None:
        """Return the most memory that the process has had resident, in bytes."""
        return system.peak_memory(self.pid) or None

    def private_memory(self) -> int:
        """Return the process's resident bytes, apart from the files that it has mapped."""
        return system.private_memory(self.pid)

    def failure(self, doing: str) -> MachineError:
        """Return an error that explains why the process ended unexpectedly."""
        self.ended.wait(2)
        if self._listener_error:
            raise self._listener_error
        code = -self._sent if self._sent else self.exit_code
        if self._stalled:
            return MachineError(
                f"The engine did nothing for {STALL_SECONDS} seconds while {doing}, "
                "so it was stopped.",
                "Check that the disk with the weights answers, and that nothing pauses the engine.",
            )
        if code == system.ILLEGAL_INSTRUCTION:
            return MachineError(
                "The engine uses instructions that this processor lacks.",
                Hint(
                    "Install a portable pack",
                    NotInClient(", or build one here with `veizik quickstart --build`"),
                    ".",
                ),
            )
        lines = "".join(f"\n  {line}" for line in list(self.log)[-8:])
        last_words = f" Its last words:{lines or ' none.'}"
        message, hint = system.explain_end(code or 0, doing, last_words)
        return MachineError(
            message or f"The engine failed while {doing}.{last_words}", hint or _CHECK_THE_MACHINE
        )

    def wait(self, event: threading.Event | None = None) -> None:
        """Wait for `event`, or else for the process's end."""
        while not (event or self.ended).wait(0.1):  # On Windows, Ctrl-C can't cut a wait short.
            pass

    def kill(self) -> None:
        """Kill the process, which holds nothing that needs saving. Any thread may call this."""
        if self._process is not None:
            self._process.kill()
            self.ended.wait(_EXIT_TIMEOUT_SECONDS)
            self.ended.set()

    def close(self) -> None:
        self.kill()
        with suppress(IndexError):  # Two threads may close at once.
            while True:
                os.close(self._given.pop())
        if self._folder_lock >= 0:
            shutil.rmtree(self.folder, ignore_errors=True)
            os.close(self._folder_lock)
            self._folder_lock = -1


def python_access(pack: Path, *writable: Path) -> Access:
    """Return what a child from `python_command` needs, to use the bindings of `pack`.

    `sys.path` can name a program's folder or a home, so only folders of packages are opened.
    """
    prefixes = [Path(sys.prefix), Path(sys.base_prefix)]
    python = [prefix / name for prefix in prefixes for name in ("lib", "lib64", "pyvenv.cfg")]
    folders = [Path(entry) for entry in sys.path if entry]
    python += [each for each in folders if any(each.glob("*.dist-info"))]
    for entry in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
        python += Path(entry).glob("lib*.so*")
    own = [
        Path(folder)
        for name, module in list(sys.modules.items())
        if name.startswith("veizik") and "." not in name
        for folder in getattr(module, "__path__", ())
    ]
    readable = (pack, Path(sys.executable), *python, *own)
    return Access(readable, writable, listable=tuple(each.parent for each in own))


def _private_folder() -> tuple[Path, int]:
    """Make a folder whose path is short enough for a socket, in a place that lasts if one can."""
    for base in system.temporary_folders():
        folder = Path(base, f"{_PREFIX}{os.urandom(6).hex()}")
        with suppress(OSError):
            folder.mkdir(0o700)
            close_to_others(folder)
            return folder, mark_in_use(folder)
    raise MachineError(
        "There is no writable temporary folder for the engine.", "Set TMPDIR to a short path."
    )


def _remove_abandoned_folders(base: Path) -> None:
    """Remove the folders that killed parents left. A live parent marks its folder as in use."""
    for folder in base.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_mtime < time.time() - 60:  # A new folder is not marked yet.
                with claiming_abandoned(folder):
                    shutil.rmtree(folder)


def _start_failure(program: str, cause: OSError | subprocess.SubprocessError) -> MachineError:
    if not isinstance(cause, OSError):  # Only confining can fail between fork and exec.
        return MachineError(
            f"The kernel refused to confine {program}.",
            "If you trust the weights, set `sandbox = false` in config.toml.",
        )
    if isinstance(cause, PermissionError) and forbids_programs(Path(program)):
        return MachineError(
            f"{program} is on a disk that is mounted noexec.",
            "Set VEIZIK_HOME to a folder on another disk, and install again.",
        )
    return MachineError(f"Could not start {program}: {cause.strerror}.", "Run `veizik doctor`.")
