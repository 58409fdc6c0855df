"""Keeps the signed packs in a publisher's state, each beside its entry for the index."""

import hashlib
from pathlib import Path

from veizik_base import disk
from veizik_base.errors import InputError, IntegrityError, UsageError
from veizik_base.platform.files import replacing
from veizik_base.records import RecordFormat
from veizik_base.report import Reporter
from veizik_installer.archive import write_archive
from veizik_installer.index import Index, IndexEntry
from veizik_manifests.digests import digest_file
from veizik_manifests.keys import PrivateKey, PublicKey
from veizik_manifests.manifest import Manifest, PackId, Requirements
from veizik_manifests.tree import describe_tree

_ENTRY = RecordFormat(IndexEntry, 2, error=InputError, hint="Pack it again.")


class Packs:
    def __init__(self, folder: Path, reporter: Reporter) -> None:
        self._folder, self._reporter = folder, reporter

    def path(self, pack: PackId) -> Path:
        return self._folder / pack.file_name

    def sign(
        self, folder: Path, pack: PackId, engine: str, requires: Requirements, key: PrivateKey
    ) -> IndexEntry:
        manifest = Manifest(pack, engine, requires, describe_tree(folder))
        signed, signer = manifest.sign(key), PublicKey.of(key)
        Manifest.open(signed, [signer])  # Refuse here whatever a client would.
        total = sum(file.size for file in manifest.files)
        for leftover in self._folder.glob(".*.partial"):
            leftover.unlink()
        with (
            disk.needing(self._folder, total),
            self._reporter.task(f"Signing {pack.file_name}", total) as progress,
            replacing(self.path(pack)) as partial,
        ):
            write_archive(partial, folder, manifest, signed, progress)
            found = digest_file(partial)
        entry = IndexEntry(
            pack=pack,
            sha256=found.sha256,
            manifest_sha256=hashlib.sha256(signed).hexdigest(),
            signer=signer,
            size=found.size,
            unpacked_size=total + len(signed),
            requires=requires,
            tag=f"client-v{pack.version}" if pack.is_client else f"v{pack.version}",
        )
        for earlier in (it.pack for it in self.entries()):
            if earlier != pack and earlier.unbranded == pack.unbranded:
                # It was packed under the product's former name, and this pack replaces it.
                self._entry_path(earlier).unlink()
                self.path(earlier).unlink(missing_ok=True)
        _ENTRY.write(self._entry_path(pack), entry)
        return entry

    def _entry_path(self, pack: PackId) -> Path:
        return self._folder / f"{pack.file_name}.json"

    def entries(self) -> list[IndexEntry]:
        paths = sorted(self._folder.glob("veizik-*.json"))
        return list(filter(None, map(_ENTRY.read, paths)))

    def waiting(self, index: Index) -> list[IndexEntry]:
        """Return the packs that are not released yet. Raises an error if one of them can't be."""
        found = []
        for entry in self.entries():
            path, released = self.path(entry.pack), index.find(entry.pack)
            if released and released.sha256 == entry.sha256:
                continue
            drop = f"or delete {path}.json to leave it out."
            if released or index.is_withdrawn(entry.pack):
                why = "released already, with other contents" if released else "withdrawn"
                raise UsageError(
                    f"Version {entry.pack.version} is {why}.",
                    f"Delete {path}.json, and pack under a new version.",
                )
            if entry.signer != index.pack_key:
                raise UsageError(
                    f"{path.name} is not signed by the present pack key.", f"Pack it again, {drop}"
                )
            if not disk.has_digest(path, entry.sha256):
                raise IntegrityError(
                    f"{path} is missing, or has changed since it was signed.",
                    f"Pack it again, {drop}",
                )
            found.append(entry)
        return found
