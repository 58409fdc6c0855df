"""A Windows machine under Wine, with conda-forge's Python, the locked wheels and this checkout.

By hand, `python -m tests.support.wine ARGUMENTS` runs that Python, as in `-m veizik status` or
`-m pytest tests/base`. Set WINEPREFIX to keep the machine between runs. Its output must go to a
pipe or a terminal: Microsoft's C runtime refuses the handles that Wine makes of files.
"""

import filecmp
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from tests.support.cli import SHARED_CACHE, Cli
from tests.support.needs import unavailable
from tests.support.windows_engine import CC
from veizik.vendor.client import wheels
from veizik.vendor.client.runtime import runtime_for
from veizik.vendor.packs import conda
from veizik.vendor.packs.cache import cache_path, create_once
from veizik_base.report import SILENT

PLATFORM = "windows-x86_64"
ROOT = Path(__file__).parents[2]
_TEST_LOCK = ROOT / "requirements/test-windows.txt"
_PACKAGE_FOLDERS = (".", "base", "installer", "licensing", "manifests")
# Debian's `wine` is a script that warns about 32-bit programs at every start.
_WINE, _SERVER = (
    shutil.which(name, path=f"/usr/lib/wine:{os.environ['PATH']}")
    for name in ("wine64", "wineserver")
)
_WINE = _WINE or shutil.which("wine")

# NumPy calls functions that Wine 8's C runtime lacks, so Python gets Microsoft's.
_UCRT = conda.Package(
    "win-64/ucrt-10.0.26100.0-h57928b3_0.conda",
    694692,
    "3005729dce6f3d3f5ec91dfc49fc75a0095f9cd23bab49efb899657297ac91a5",
)
# Wheels that are written in Rust get their random numbers from a DLL that Wine 8 lacks.
_BCRYPT_PRIMITIVES = """
unsigned char SystemFunction036(void *, unsigned long);
__declspec(dllexport) int ProcessPrng(void *to, unsigned long long size) {
    return SystemFunction036(to, size);
}
"""
_REGISTRY = r"""REGEDIT4

[HKEY_CURRENT_USER\Software\Wine]
"Version"="win10"

[HKEY_CURRENT_USER\Software\Wine\Drivers]
"Graphics"="null"

[HKEY_CURRENT_USER\Software\Wine\DllOverrides]
"ucrtbase"="builtin"

[HKEY_CURRENT_USER\Software\Wine\AppDefaults\python.exe\DllOverrides]
"ucrtbase"="native,builtin"
"""


def windows_path(path):
    """Return the name that a file of this machine has under Wine."""
    _, inside, rest = str(Path(path).absolute()).rpartition("/drive_c")
    return ("C:" if inside else "Z:") + rest.replace("/", "\\")


@dataclass
class WineCli(Cli):
    """A Windows program, run as `Cli` runs veizik. An argument that is a Path is translated."""

    program: str = _WINE
    command: tuple = ()

    @property
    def env(self):
        """Return no variable of this machine that names a folder, so Windows's own are used."""
        kept = {name: text for name, text in super().env.items() if not text.startswith("/")}
        given = {name: str(_translated(value)) for name, value in self.extra_env.items()}
        return kept | {"HOME": str(Path.home()), "PATH": os.defpath} | given

    def __call__(self, *arguments, **options):
        return super().__call__(*map(_translated, (*self.command, *arguments)), **options)

    def start(self, *arguments, **options):
        return super().start(*map(_translated, (*self.command, *arguments)), **options)


def _translated(value):
    return windows_path(value) if isinstance(value, Path) else value


@dataclass(frozen=True)
class Machine:
    prefix: Path

    @property
    def variables(self):
        return {
            "WINEPREFIX": str(self.prefix),
            "WINEDEBUG": os.environ.get("WINEDEBUG", "-all"),
            "WINEDLLOVERRIDES": "winedbg.exe,winemenubuilder.exe,mscoree,mshtml=d",
            "LC_ALL": "C.UTF-8",  # Wine reads the names of files in this encoding.
        }

    @property
    def local(self):
        """The account's %LOCALAPPDATA%."""
        return next(self.prefix.glob("drive_c/users/*/AppData/Local"))

    def program(self, command, **variables):
        """Return the program and first arguments in `command`."""
        return WineCli(self.prefix, self.variables | variables, command=tuple(command))

    def python(self):
        return self.program([checkout_folder() / "python/python.exe"])

    def run(self, *command, **options):
        """Run one of Wine's own programs. Its services would keep a pipe open, so it gets none."""
        silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        return subprocess.run(command, env=os.environ | self.variables, **silent, **options)

    def stop(self):
        """End every program of this machine."""
        self.run(_SERVER, "--kill")
        self.run(_SERVER, "--wait")


@contextmanager
def running(prefix):
    """Yield a machine with a registry and a vault of its own. Its programs end with the block."""
    if not _WINE or not shutil.which(CC):
        unavailable("Wine or mingw is not installed")
    if not (prefix / "system.reg").exists():
        shutil.copytree(_template(), prefix, symlinks=True, dirs_exist_ok=True)
        (prefix / "dosdevices/z:").symlink_to("/")
    machine = Machine(prefix)
    try:
        machine.run(_SERVER, "--persistent")
        machine.run(_WINE, "cmd", "/c", "exit", check=True)
        yield machine
    finally:
        machine.stop()


def checkout_folder():
    """Return a client's Python and launcher, but with pytest, and importing this checkout."""
    runtime = runtime_for(PLATFORM, SHARED_CACHE, SILENT).folder

    def make(folder):
        shutil.copytree(runtime, folder, dirs_exist_ok=True, copy_function=os.link)
        packages = folder / "python/Lib/site-packages"
        wheels.unpack(_TEST_LOCK, PLATFORM, SHARED_CACHE, more := folder / "more", SILENT)
        paths = (folder / "python/python._pth").read_text().split()
        paths += [
            f"../{more.name}",
            *(windows_path((ROOT / it).resolve()) for it in _PACKAGE_FOLDERS),
        ]
        (folder / "python/python._pth").unlink()
        (folder / "python/python._pth").write_text("\n".join(paths))
        own = metadata.distribution("veizik")
        (about := packages / f"veizik-{own.version}.dist-info").mkdir()
        (about / "METADATA").write_text(own.read_text("METADATA"))

    key = _key(ROOT, runtime.name, _TEST_LOCK.read_text())
    return create_once(cache_path(SHARED_CACHE, f"wine-python-{key}"), make, SILENT)


def _template():
    def make(folder):
        machine, system = Machine(folder), folder / "drive_c/windows/system32"
        with tempfile.TemporaryDirectory() as scratch:
            (settings := Path(scratch, "settings.reg")).write_text(_REGISTRY)
            try:
                machine.run(_WINE, "wineboot", "--init", check=True)
                machine.run(_WINE, "reg", "import", windows_path(settings), check=True)
            finally:
                machine.stop()
            conda.unpack(_UCRT, SHARED_CACHE, Path(scratch), SILENT)
            shutil.copyfile(Path(scratch, "ucrtbase.dll"), system / "ucrtbase.dll")
        compile_dll = [CC, "-shared", "-o", system / "bcryptprimitives.dll", "-xc", "-"]
        subprocess.run(compile_dll, input=_BCRYPT_PRIMITIVES, text=True, check=True)
        _shrink(folder)

    version = subprocess.check_output([_WINE, "--version"])
    key = _key(version, _REGISTRY, _BCRYPT_PRIMITIVES, _UCRT)
    return create_once(cache_path(SHARED_CACHE, f"wine-prefix-{key}"), make, SILENT)


def _shrink(prefix):
    """Cut the links to this machine's folders, and link to Wine's DLLs instead of copying them."""
    originals = {it.name: it for it in Path("/usr/lib").glob("*/wine/x86_64-windows/*")}
    for folder, folders, files in os.walk(prefix):
        for path in (Path(folder, name) for name in (*folders, *files)):
            if path.is_symlink() and path.name != "c:":
                path.unlink()
            elif path.name in originals and filecmp.cmp(path, originals[path.name]):
                path.unlink()
                path.symlink_to(originals[path.name])
    (prefix / "wineserver").unlink(missing_ok=True)  # Debian's names the server's socket there.
    (prefix / ".update-timestamp").write_text("disable\n")


def _key(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        running(Path(os.environ.get("WINEPREFIX", scratch))) as machine,
    ):
        command = [_WINE, checkout_folder() / "python/python.exe", *sys.argv[1:]]
        sys.exit(subprocess.call(command, env=os.environ | machine.variables))
