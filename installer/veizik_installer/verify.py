"""Verifies the pack and the models' catalogues at every start, with no network and no writing."""

import hashlib
import stat
from pathlib import Path

from veizik_base.errors import IntegrityError
from veizik_installer.model_records import AcceptedModel
from veizik_installer.store import REPAIR, Installed
from veizik_manifests.manifest import MANIFEST_NAME, MAX_MANIFEST_BYTES, Manifest
from veizik_manifests.model_package import MAX_PACKAGE_BYTES, ModelPackage
from veizik_manifests.tree import Difference, compare_tree


def verify_pack(installed: Installed, *, sha256: bool = False) -> Manifest:
    """Check the manifest's digest, its signature and then every file, and return the manifest.

    `sha256` compares files by SHA-256 and not BLAKE3. Raises IntegrityError, naming each change.
    """
    manifest = _open_manifest(installed)
    differences = compare_tree(
        installed.path, manifest.files, ignore=[MANIFEST_NAME], sha256=sha256
    )
    if differences:
        raise _damaged(installed, differences)
    return manifest


def verify_model(path: Path, accepted: AcceptedModel) -> ModelPackage:
    """Check a model's catalogue by its digest and signature. Raises IntegrityError if it fails."""

    def refuse(problem: str) -> IntegrityError:
        return IntegrityError(f"The catalogue of {accepted.label}, {path}, is {problem}.", REPAIR)

    if not path.is_file():
        raise refuse("missing")
    try:
        with path.open("rb") as file:
            data = file.read(MAX_PACKAGE_BYTES + 1)
    except OSError as cause:
        raise refuse("unreadable") from cause
    if hashlib.sha256(data).hexdigest() != accepted.sha256:
        raise refuse("not what its publisher signed")
    package = ModelPackage.open(data, accepted.signer)
    if (package.key, package.version) != (accepted.key, accepted.version):
        raise refuse("made for another model")
    return package


def _open_manifest(installed: Installed) -> Manifest:
    def refuse(problem: str) -> IntegrityError:
        return _damaged(installed, [Difference(MANIFEST_NAME, problem)])

    path = installed.path / MANIFEST_NAME
    try:
        if not stat.S_ISREG(path.lstat().st_mode):
            raise refuse("no longer a regular file")
        with path.open("rb") as file:
            data = file.read(MAX_MANIFEST_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError) as cause:
        raise refuse("missing") from cause
    except OSError as cause:
        raise refuse("unreadable") from cause
    if hashlib.sha256(data).hexdigest() != installed.manifest_sha256:
        raise refuse("changed")
    try:
        manifest, _ = Manifest.open(data, [installed.accepted.signer])
    except IntegrityError as cause:
        raise refuse("not signed by the key that was accepted at install") from cause
    if manifest.pack != installed.pack:
        raise refuse("made for another pack")
    return manifest


def _damaged(installed: Installed, differences: list[Difference]) -> IntegrityError:
    lines = "".join(f"\n  {difference}" for difference in differences)
    kind = "client" if installed.pack.is_client else "engine"
    return IntegrityError(
        f"The {kind} in {installed.path} is not what its publisher signed:{lines}", REPAIR
    )
