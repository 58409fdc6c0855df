"""Collects the wheels of veizik and of all that it depends on.

veizik is on no package index, so its wheel is packed from the code that is running. That works
however it was installed. Only its dependencies come from an index, through pip.
"""

import base64
import csv
import hashlib
import io
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from collections.abc import Iterator
from importlib import metadata, util
from pathlib import Path

from veizik_base import disk
from veizik_base.errors import IntegrityError, MachineError, UnavailableError
from veizik_base.files import write_atomically
from veizik_base.report import Reporter

THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
LISTING = "requirements.txt"
ROOM_BYTES = 100_000_000  # The wheels take about 60 MB.

_PACKAGES = ("veizik", "veizik_base", "veizik_installer", "veizik_licensing", "veizik_manifests")
_DESCRIPTIONS = ("METADATA", "WHEEL", "entry_points.txt", "licenses/LICENSE")
_WITHOUT = "If the other machine has veizik already, add --no-wheels."


def collect(folder: Path, python: str, reporter: Reporter) -> None:
    """Fill `folder` with the wheels for that version of Python, unless it has them already."""
    name, wheel = _own_wheel()
    fresh = folder.with_name(f".{folder.name}.partial")
    disk.remove(fresh)
    if disk.has_digest(folder / name, hashlib.sha256(wheel).hexdigest()):
        listing = folder / LISTING
        if listing.is_file() and listing.read_bytes() == _listing(folder, python):
            return
    try:
        write_atomically(fresh / name, wheel)
        with reporter.task(f"Fetching veizik's dependencies for Python {python}"):
            _download_dependencies(fresh / name, python)
        write_atomically(fresh / LISTING, _listing(fresh, python))
        disk.remove(folder)
        fresh.rename(folder)
    finally:
        disk.remove(fresh)


def _own_wheel() -> tuple[str, bytes]:
    """Return a wheel's name and bytes. The same code always gives the same bytes."""
    try:
        package = metadata.distribution("veizik")
    except metadata.PackageNotFoundError:
        raise MachineError(
            "veizik runs from a folder that was never installed, so it has no wheel.",
            f"Run `pip install --editable .` there. {_WITHOUT}",
        ) from None
    files, info = dict(_code()), f"veizik-{package.version}.dist-info"
    for file in package.files or ():
        # A new record would hide from `doctor` that a file was changed after its install.
        is_code = file.parts[0] in _PACKAGES
        if is_code and file.hash and _digest(files.get(str(file), b"")) != file.hash.value:
            raise IntegrityError(
                f"veizik's own file {file.locate()} has changed since it was installed.",
                "Install veizik again.",
            )
    for name in _DESCRIPTIONS:
        if (text := package.read_text(name)) is not None:
            files[f"{info}/{name}"] = text.encode()
    record = io.StringIO()
    rows = [(name, f"sha256={_digest(data)}", len(data)) for name, data in files.items()]
    csv.writer(record).writerows([*rows, (f"{info}/RECORD", "", "")])
    files[f"{info}/RECORD"] = record.getvalue().encode()
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return f"veizik-{package.version}-py3-none-any.whl", wheel.getvalue()


def _code() -> Iterator[tuple[str, bytes]]:
    for package in _PACKAGES:
        spec = util.find_spec(package)
        assert spec and spec.origin
        folder = Path(spec.origin).parent
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            name = path.relative_to(folder.parent)
            if not any(part == "__pycache__" or part.startswith(".") for part in name.parts):
                yield str(name), path.read_bytes()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def _download_dependencies(wheel: Path, python: str) -> None:
    """Ask for the versions that run here, unless the wheels are for another Python."""
    here = {it.name: it.version for it in reversed(list(metadata.distributions())) if it.name}
    pins = [f"{name}=={version}\n" for name, version in here.items() if name != "veizik"]
    constraints = wheel.with_name("constraints.txt")
    constraints.write_text("".join(pins if python == THIS_PYTHON else ()))
    options = ["--quiet", "--no-input", "--disable-pip-version-check", "--only-binary", ":all:"]
    options += ["--python-version", python, "--constraint", constraints.name, "--dest", "."]
    done = subprocess.run(
        [*pip_command(_WITHOUT), "download", *options, f"./{wheel.name}"],
        cwd=wheel.parent,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    constraints.unlink()
    if done.returncode:
        said = "".join(f"\n  {line[:300]}" for line in done.stderr.strip().splitlines()[-5:])
        raise UnavailableError(
            f"pip could not fetch veizik's dependencies for Python {python}:{said}",
            f"Check the network and pip's settings, such as PIP_INDEX_URL. {_WITHOUT}",
        )


def pip_command(other_way: str = "") -> list[str]:
    """Return a command that runs pip. uv and pipx leave it out, but Python usually bundles one."""
    if util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    folders = (
        Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled"),
        Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or "/usr/share/python-wheels"),
    )
    for folder in folders:
        for wheel in folder.glob("pip-*.whl"):
            return [sys.executable, str(wheel / "pip")]
    if program := shutil.which("pip3") or shutil.which("pip"):
        return [program]
    raise MachineError(
        "pip is needed to fetch packages, and there is none.",
        f"On Debian or Ubuntu: sudo apt install python3-pip\n{other_way}".strip(),
    )


def _listing(folder: Path, python: str) -> bytes:
    """Return a requirements file with digests, so that pip refuses a damaged wheel."""
    lines = [f"# For Python {python}\n"]
    for wheel in sorted(folder.glob("*-*.whl")):
        name, version = wheel.name.split("-")[:2]
        digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
        lines.append(f"{name}=={version} --hash=sha256:{digest}\n")
    return "".join(lines).encode()
