"""Examines this machine and its install. It changes nothing, and needs no network."""

import base64
import csv
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path

import veizik
from veizik.device.licensee import Licensee
from veizik.device.update_check import UpdateCheck
from veizik.engine.server import check_system_config
from veizik.site import Site
from veizik.site.client import running_client
from veizik.site.confinement import confinement
from veizik.tools.doctor.administration import check_administration
from veizik.tools.doctor.check import Check
from veizik.tools.doctor.gpus import check_gpus
from veizik.tools.doctor.licence import check_licence
from veizik.tools.doctor.verify import verify_client
from veizik_base import disk
from veizik_base.errors import VeizikError
from veizik_base.hints import InstallCommand, run
from veizik_base.platform import hardware, sandbox
from veizik_base.platform.accounts import others_may_write
from veizik_base.platform.files import forbids_programs
from veizik_base.platform.machine import cpu_name
from veizik_base.report import format_size
from veizik_installer import machine
from veizik_installer.slots import CLIENT_KEY, VersionId
from veizik_installer.store import HOW_TO_INSTALL, Installed, Store
from veizik_installer.verify import verify_model, verify_pack
from veizik_installer.weights.cache import hub_cache
from veizik_manifests.manifest import Requirements

_LOW_DISK_BYTES = 5_000_000_000  # This is about one mid-sized model.
_NO_REQUIREMENTS = Requirements()


def examine(site: Site) -> Iterator[Check]:
    yield _install_root(site)
    installed, requires = None, _NO_REQUIREMENTS
    try:
        store = Store(site.data)
        if (installed := store.installed()) is None:
            yield Check("engine", "failure", "none is installed", HOW_TO_INSTALL)
        else:
            with store.reading(installed):
                manifest = verify_pack(installed)
            requires = manifest.requires
            store.require()
            pack = installed.pack
            detail = f"{pack.version} ({pack.backend}), all {len(manifest.files)} files as signed"
            yield Check("engine", "pass", detail)
            yield from _own_models(installed)
    except VeizikError as error:
        yield Check("engine", "failure", error.message, error.hint)
    yield _catching_errors("settings", lambda: _settings(site))
    yield _catching_errors("sandbox", lambda: _sandbox(site))
    yield from check_administration(site, installed)
    yield (
        _catching_errors("client", lambda: _client(site, installed))
        if running_client()
        else _own_files()
    )
    if installed:
        try:
            licensee = Licensee.of(site, installed)
        except VeizikError as error:
            yield Check("device id", "failure", error.message, error.hint)
        else:
            yield from check_licence(licensee)
    yield _catching_errors("disk", lambda: _disk(site))
    yield _cpu(requires)
    yield _catching_errors("GPU", lambda: check_gpus(site))


def _catching_errors(name: str, check: Callable[[], Check]) -> Check:
    try:
        return check()
    except VeizikError as error:
        return Check(name, "failure", error.message, error.hint)
    except OSError as error:
        detail = f"{error.strerror}: {error.filename}"
        return Check(name, "failure", detail, "Check its owner and permissions.")


def _own_models(installed: Installed) -> Iterator[Check]:
    """Report each of the vendor's own models that is damaged, or pulled and withdrawn."""
    for model in installed.models_in_use:
        try:
            verify_model(installed.catalogue(model), model)
            if model.key in installed.model_versions:
                installed.require_model(model.key, model.version)
        except VeizikError as error:
            yield Check("model", "failure", error.message, error.hint)


def _install_root(site: Site) -> Check:
    folder = site.data
    name, existing = "install root", _nearest_existing(folder)
    move = "Set VEIZIK_HOME to a folder on another disk, and install again."
    if not existing.is_dir():
        return Check(name, "failure", f"{existing} is not a folder", "Move that file away.")
    if forbids_programs(existing):
        return Check(name, "failure", f"{folder} is on a disk that is mounted noexec", move)
    if existing == folder and others_may_write(folder):
        return Check(name, "warning", f"every user can write to {folder}", f"chmod o-w {folder}")
    if site.system:
        return Check(name, "pass", f"{folder}, which every account shares")
    if not os.access(existing, os.W_OK):
        return Check(name, "warning", f"{folder} is read-only, so updates will fail", move)
    return Check(name, "pass", str(folder))


def _settings(site: Site) -> Check:
    check_system_config()
    path = site.config_folder / "config.toml"
    if site.config.weights_check == "quick":
        return Check(
            "settings",
            "warning",
            "weights are checked by size and times alone",
            f"Remove weights_check from {path}, unless a model is larger than memory.",
        )
    return Check("settings", "pass", str(path) if path.exists() else "the defaults")


def _sandbox(site: Site) -> Check:
    if not confinement(site, sandbox.Access()):
        remedy = f"Remove `sandbox` from {site.config_folder / 'config.toml'}."
        return Check("sandbox", "warning", "it is off, so the engine is not confined", remedy)
    detail = f"confines {' and '.join(sandbox.offered()) or 'nothing'}"
    if shortfall := sandbox.shortfall():
        remedy = "Run only weights that you trust, or use a system that offers more."
        return Check("sandbox", "warning", f"{detail}, {shortfall}", remedy)
    return Check("sandbox", "pass", detail)


def _client(site: Site, engine: Installed | None) -> Check:
    running, checked = running_client(), verify_client(site, sha256=False)
    assert running
    if checked and checked.error:
        raise checked.error
    version = checked.installed.accepted.id if checked else VersionId(CLIENT_KEY, running.version)
    records = [checked.installed] if checked else []
    if engine and engine.root_sha256 == running.root_sha256:
        records.append(engine)
    update = run(InstallCommand("update"))
    for record in records:
        record.withdrawals.refuse(version, update)
    if UpdateCheck(site, running.root_sha256).latest.withdrawn_client == version.version:
        return Check("client", "failure", f"The publisher has withdrawn {version.label}.", update)
    if checked is None:
        detail = f"{version.version} in {running.path}, whose files no record vouches for"
        return Check("client", "warning", detail, "Install it with the publisher's install script.")
    return Check("client", "pass", f"{version.version}, all {checked.files} files as signed")


def _own_files() -> Check:
    name, again = "veizik's files", "Install veizik again, with pip's --force-reinstall."
    try:
        package = metadata.distribution("veizik")
    except metadata.PackageNotFoundError:
        return Check(name, "warning", "not an installed package", "Install it with pip.")
    if json.loads(package.read_text("direct_url.json") or "{}").get("dir_info", {}).get("editable"):
        checkout = Path(veizik.__file__).parent.parent
        detail = f"run from the checkout {checkout}, of which pip keeps no digests"
        return Check(name, "warning", detail, "`git status` there shows any change.")
    # Read by hand, because newer Pythons leave missing files out of `package.files`.
    rows = csv.reader((package.read_text("RECORD") or "").splitlines())
    recorded = {Path(str(package.locate_file(row[0]))): row[1] for row in rows if row[1:2] != [""]}
    if not recorded:
        return Check(name, "warning", "the package has no record of its files", again)
    faults = [
        f"{path}: {why}" for path, digest in recorded.items() if (why := _fault(path, digest))
    ]
    folders = {path.parent for path in recorded if path.name == "__init__.py"}
    faults += [f"{p}: added" for f in sorted(folders) for p in f.glob("*.py") if p not in recorded]
    if faults:
        return Check(name, "failure", "\n".join(["not as installed:", *faults]), again)
    return Check(name, "pass", f"all {len(recorded)} match the package's record")


def _fault(path: Path, recorded: str) -> str:
    algorithm, _, expected = recorded.partition("=")
    try:
        digest = hashlib.new(algorithm, path.read_bytes()).digest()
    except OSError:
        return "missing"
    return "" if base64.urlsafe_b64encode(digest).decode().rstrip("=") == expected else "changed"


def _disk(site: Site) -> Check:
    folders = (site.data, site.cache, hub_cache())
    if blocked := next(
        (each for each in map(_nearest_existing, folders) if not each.is_dir()), None
    ):
        return Check("disk", "failure", f"{blocked} is not a folder", "Move that file away.")
    room = [(disk.free_space(_nearest_existing(each)), each) for each in folders]
    known = [(free, folder) for free, folder in room if free is not None]
    if not known:
        return Check("disk", "pass", f"the disk of {site.data} does not report its size")
    free, folder = min(known)
    detail = f"{format_size(free)} free for {folder}"
    if free < _LOW_DISK_BYTES:
        return Check("disk", "warning", detail, "Free some space; `veizik remove` deletes a model.")
    return Check("disk", "pass", detail)


def _cpu(requires: Requirements) -> Check:
    if obstacles := machine.obstacles(requires):
        detail = f"the engine can't run here: {'; '.join(obstacles)}"
        return Check(
            "CPU", "failure", detail, run(InstallCommand("install"), " for a pack that fits.")
        )
    memory = format_size(hardware.available_memory())
    return Check("CPU", "pass", f"{cpu_name()}, {hardware.default_threads()} cores, {memory} free")


def _nearest_existing(path: Path) -> Path:
    """Return the path, or else the closest of its parents that exists."""
    return next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110
