"""Confines a child process with Landlock, a seccomp filter and no_new_privs. None needs root.

Landlock limits the files that the child opens, and closes other processes to it. The filter stops
connections, new processes and calls that reach past Landlock. Each is used if the kernel has it.
"""

import ctypes
import errno
import os
import re
import stat
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from veizik_base.platform.access import Access

FILES, NETWORK = "files", "network"

_SYSTEM = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/nix/store", "/gnu/store"),
    # Not all of /proc, where other programs' command lines are.
    *("/etc/ld.so.cache", "/sys", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/dev/urandom"),
)
_SYSTEM_FOR_GPUS = ("/usr", "/opt", "/run/opengl-driver")
# What drivers read in the folders that also hold secrets and other programs' command lines.
_ENTRIES_FOR_GPUS = {
    "/proc": "driver|sys|bus|devices|misc|modules|filesystems|version|interrupts|mtrr|cgroups"
    "|uptime|loadavg|vmstat|zoneinfo|swaps",
    "/etc": r"(vulkan|OpenCL|glvnd|egl|drirc|nvidia|nv_|nvsci|cuda|amd|rocm|hip|intel|igfx|mali"
    r"|ld\.so|modprobe).*|ati|xdg|udev|.*-release|passwd|group|nsswitch\.conf|localtime|hostname",
}
_GPU_DEVICES = "dri|kfd|dxg|accel|dma_heap|udmabuf|(nvidia|nvhost|nvgpu|nvmap|mali).*"

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = (1 << n for n in range(6))
_MAKE_DIR, _MAKE_REG, _MAKE_SOCK, _TRUNCATE, _IOCTL_DEV = (1 << n for n in (7, 8, 9, 14, 15))
_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV
_READ = _EXECUTE | _READ_FILE | _READ_DIR
_USE = _READ_FILE | _READ_DIR | _WRITE_FILE | _TRUNCATE | _IOCTL_DEV
# The child makes no links, which its parent might follow.
_WRITE = _USE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_REG | _MAKE_SOCK
_RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15, 4: 15}  # Later versions have 16 or more.
_SCOPES_SINCE, _ABSTRACT_SOCKETS_AND_SIGNALS = 6, 0b11

_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, _PR_SET_NO_NEW_PRIVS = 22, 2, 38
_CAPABILITIES_VERSION, _CAP_DAC_OVERRIDE = 0x20080522, 1 << 1
# For each processor: its column in the tables of calls, and the kernel's name for its convention.
_PROCESSORS = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_SOCKET, _SOCKETPAIR, _CLONE, _CLONE3 = (41, 198), (53, 199), (56, 220), 435
_PRCTL, _SETPRIORITY = (157, 167), (141, 140)
# fmt: off
# These take a process id first, and are allowed with 0, which means the caller. sched_setaffinity
# can't be among them: OpenMP binds its threads by id, and a filter can't tell whose an id is.
_ONLY_ON_ITSELF = {
    "prlimit64": (302, 261), "sched_setparam": (142, 118), "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
}
_REFUSED = {
    # A new process would outlive the child.
    "fork": (57, None), "vfork": (58, None),
    # These reach a socket, another process, or the account's keys and shared memory.
    "connect": (42, 203), "io_uring_setup": (425, 425), "ptrace": (101, 117),
    "process_vm_readv": (310, 270), "process_vm_writev": (311, 271), "pidfd_getfd": (438, 438),
    "ioprio_set": (251, 30),
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195), "msgsnd": (69, 189),
    "msgrcv": (70, 188), "msgctl": (71, 187), "semop": (65, 193), "semctl": (66, 191),
    "semtimedop": (220, 192), "mq_open": (240, 180), "mq_unlink": (241, 181),
    # These are the usual ways to privileges.
    "unshare": (272, 97), "setns": (308, 268), "bpf": (321, 280), "perf_event_open": (298, 241),
    # Landlock lets these change or watch a file that the child can't open.
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "chown": (92, None), "lchown": (94, None), "fchown": (93, 55), "fchownat": (260, 54),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7), "setxattrat": (463, 463),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16),
    "removexattrat": (466, 466), "file_setattr": (469, 469), "truncate": (76, 45),
    "inotify_add_watch": (254, 27), "fanotify_mark": (301, 263),
}
# fmt: on
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x45, 0x06
_NUMBER, _CONVENTION, _FIRST_ARGUMENT, _SECOND_ARGUMENT = 0, 4, 16, 24
_ALLOW, _FAIL, _X32_CALLS = 0x7FFF0000, 0x00050000, 0x40000000
_AF_UNIX, _SOCK_STREAM, _SOCK_SEQPACKET, _CLONE_THREAD, _PR_SET_PDEATHSIG = 1, 1, 5, 0x10000, 1

_LIBC = ctypes.CDLL(None, use_errno=True)


def offered() -> tuple[str, ...]:
    """Return what this kernel can confine."""
    return (FILES,) * bool(_landlock_version()) + (NETWORK,) * _has_seccomp()


def shortfall() -> str:
    """Return why the sandbox confines less than it should, or "" if it confines all."""
    needs = {FILES: "Landlock (Linux 5.13 or later)", NETWORK: "seccomp filters"}
    lacking = [need for name, need in needs.items() if name not in offered()]
    return f"for want of {' and '.join(lacking)}" if lacking else ""


@contextmanager
def confining(access: Access) -> Iterator[Callable[[], None]]:
    """Yield a function that confines its caller for good, to call between fork and exec."""
    program = _filter() if _has_seccomp() else b""
    with ExitStack() as stack:
        ruleset = _ruleset(access, stack) if _landlock_version() else None

        def confine() -> None:
            _call(_LIBC.prctl, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
            _drop_capabilities()
            if ruleset is not None:
                _allow(ruleset, ["/proc/self"], _USE)  # CUDA fails unless it can name its threads.
                _call(_LIBC.syscall, _RESTRICT_SELF, ruleset, 0)
            if program:
                where = ctypes.cast(ctypes.c_char_p(program), ctypes.c_void_p).value
                described = struct.pack("HP", len(program) // 8, where)
                _call(_LIBC.prctl, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, described, 0, 0)

        yield confine


def _call(function: Callable[..., int], *arguments: object) -> int:
    result = function(*(ctypes.c_long(it) if isinstance(it, int) else it for it in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@cache
def _landlock_version() -> int:
    with suppress(OSError):
        return _call(_LIBC.syscall, _CREATE_RULESET, None, 0, 1)
    return 0


@cache
def _has_seccomp() -> bool:
    """Only a kernel that takes filters tries to read a missing filter. An emulator does not."""
    try:
        _call(_LIBC.prctl, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, None, 0, 0)
    except OSError as error:
        return error.errno == errno.EFAULT and os.uname().machine in _PROCESSORS
    return False


def _drop_capabilities() -> None:
    """Root keeps only the right to open files that others own, as far as Landlock allows."""
    header, held = ctypes.create_string_buffer(8), ctypes.create_string_buffer(24)
    struct.pack_into("Ii", header, 0, _CAPABILITIES_VERSION, 0)
    _call(_LIBC.capget, header, held)
    kept = struct.unpack_from("I", held)[0] & _CAP_DAC_OVERRIDE
    _call(_LIBC.capset, header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


def _known_rights() -> int:
    return (1 << _RIGHTS_BY_VERSION.get(_landlock_version(), 16)) - 1


def _ruleset(access: Access, stack: ExitStack) -> int:
    scopes = _ABSTRACT_SOCKETS_AND_SIGNALS * (_landlock_version() >= _SCOPES_SINCE)
    handled = struct.pack("3Q", _known_rights(), 0, scopes)
    ruleset = _call(_LIBC.syscall, _CREATE_RULESET, handled, len(handled), 0)
    stack.callback(os.close, ruleset)
    _allow(ruleset, [*_SYSTEM, *_library_folders(), *access.readable], _READ)
    _allow(ruleset, ["/dev/null"], _USE)
    _allow(ruleset, access.writable, _WRITE)
    _allow(ruleset, access.listable, _READ_DIR)
    if access.gpu:
        _allow(ruleset, _SYSTEM_FOR_GPUS, _READ)
        for folder, names in _ENTRIES_FOR_GPUS.items():
            _allow(ruleset, _entries(folder, names), _READ)
        _allow(ruleset, _entries("/dev", _GPU_DEVICES), _USE)
    return ruleset


def _entries(folder: str, names: str) -> list[Path]:
    return [each for each in Path(folder).glob("*") if re.fullmatch(names, each.name)]


def _library_folders() -> set[bytes]:
    """Return the folders in which the system's loader has found libraries."""
    with suppress(OSError):
        return set(re.findall(rb"\0(/[^\0]+)/", Path("/etc/ld.so.cache").read_bytes()))
    return set()


def _allow(ruleset: int, paths: Iterable[str | bytes | Path], rights: int) -> None:
    for path in paths:
        with suppress(OSError):  # A path that is absent, or that takes no rule, stays closed.
            descriptor = os.open(path, os.O_PATH)
            try:
                possible = -1 if stat.S_ISDIR(os.fstat(descriptor).st_mode) else _OF_A_FILE
                rule = struct.pack("=Qi", rights & possible & _known_rights(), descriptor)
                _call(_LIBC.syscall, _ADD_RULE, ruleset, 1, rule, 0)
            finally:
                os.close(descriptor)


def _filter() -> bytes:
    """Return a classic BPF program. A step is a code, skips if true and if false, and a value."""
    column, convention = _PROCESSORS[os.uname().machine]
    allow, refuse = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _FAIL | errno.EPERM)
    unknown = (_RETURN, 0, 0, _FAIL | errno.ENOSYS)
    steps = [
        *((_LOAD, 0, 0, _CONVENTION), (_IF_EQUAL, 1, 0, convention), unknown),
        *((_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), unknown),
    ]
    # A datagram socket could send to any address without connecting.
    unix_streams_only = [
        *((_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_EQUAL, 0, 4, _AF_UNIX)),
        *((_LOAD, 0, 0, _SECOND_ARGUMENT), (_AND, 0, 0, 0xF)),
        *((_IF_EQUAL, 2, 0, _SOCK_STREAM), (_IF_EQUAL, 1, 0, _SOCK_SEQPACKET), refuse, allow),
    ]
    first, second = (_LOAD, 0, 0, _FIRST_ARGUMENT), (_LOAD, 0, 0, _SECOND_ARGUMENT)
    if_zero = [(_IF_EQUAL, 1, 0, 0), refuse]
    rules = {
        _SOCKET[column]: unix_streams_only,
        _SOCKETPAIR[column]: unix_streams_only,
        _CLONE[column]: [first, (_IF_ANY_BIT, 1, 0, _CLONE_THREAD), refuse, allow],
        _PRCTL[column]: [first, (_IF_EQUAL, 0, 1, _PR_SET_PDEATHSIG), refuse, allow],
        _SETPRIORITY[column]: [first, *if_zero, second, *if_zero, allow],
        **{each[column]: [first, *if_zero, allow] for each in _ONLY_ON_ITSELF.values()},
        _CLONE3: [unknown],  # A filter can't read its flags. The C library then uses clone.
        **{number: [refuse] for each in _REFUSED.values() if (number := each[column])},
    }
    for number, rule in rules.items():
        steps += [(_IF_EQUAL, 0, len(rule), number), *rule]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, allow])
