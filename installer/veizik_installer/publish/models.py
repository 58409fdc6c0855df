"""Keeps the signed models in a publisher's state, each beside its entry for the index.

The weights are copied in, so that the vendor's own files may change or go before a release.
"""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from veizik_base import disk
from veizik_base.blobs import BlobStore, blob_name
from veizik_base.errors import InputError, IntegrityError, UsageError
from veizik_base.files import write_atomically
from veizik_base.platform.files import sync
from veizik_base.records import RecordFormat
from veizik_base.report import Reporter
from veizik_base.schema import JsonReader
from veizik_installer.download import LocalFile, download, sha256_of
from veizik_installer.index import Index, ModelEntry
from veizik_installer.model_records import Blob, Part
from veizik_installer.parts import Slice
from veizik_manifests.keys import PrivateKey, PublicKey
from veizik_manifests.model_note import ModelNote
from veizik_manifests.model_package import ModelPackage, PackagedFile

PART_BYTES = 2_000_000_000  # under GitHub's limit of 2 GiB
_ENTRY = RecordFormat(ModelEntry, error=InputError, hint="Add the model again.")


class Models:
    def __init__(self, folder: Path, reporter: Reporter) -> None:
        self._folder, self._reporter = folder, reporter

    def catalogue_path(self, entry: ModelEntry) -> Path:
        return self._folder / entry.file_name

    def blob_path(self, sha256: str) -> Path:
        return self._folder / "weights" / sha256

    def sign(self, package: ModelPackage, paths: Sequence[Path], key: PrivateKey) -> ModelEntry:
        """`paths` are the places of the package's files, in their order."""
        signed, signer = package.sign(key), PublicKey.of(key)
        ModelPackage.open(signed, signer)  # Refuse here whatever a client would.
        files = [file for weights in package.weights for file in weights.files]
        blobs = [self._keep(*pair, package.private) for pair in zip(files, paths, strict=True)]
        entry = ModelEntry(
            key=package.key,
            version=package.version,
            size=len(signed),
            sha256=hashlib.sha256(signed).hexdigest(),
            signer=signer,
            min_engine=package.min_engine,
            private=package.private,
            blobs=tuple(dict.fromkeys(blobs)),
        )
        JsonReader("The model", UsageError, "Add fewer files.").convert(entry.to_json(), ModelEntry)
        write_atomically(self.catalogue_path(entry), signed)
        _ENTRY.write(self._entry_path(entry), entry)
        return entry

    def entries(self) -> list[ModelEntry]:
        return list(filter(None, map(_ENTRY.read, sorted(self._folder.glob("*.entry.json")))))

    def waiting(self, index: Index) -> list[ModelEntry]:
        """Return the models that are not released yet. Raises an error if one of them can't be."""
        found = []
        for entry in self.entries():
            released = index.find_model(entry.key, entry.version)
            if entry.label in index.withdrawn_models or (
                released and released.sha256 == entry.sha256
            ):
                continue
            record = self._entry_path(entry)
            again = f"Add it again, or delete {record} to leave it out."
            if released:
                raise UsageError(
                    f"{entry.label} is released already, with other contents.",
                    f"Delete {record}, and add it under a new version.",
                )
            if entry.signer != index.pack_key:
                raise UsageError(f"{entry.label} is not signed by the present pack key.", again)
            files = {self.blob_path(blob.sha256): blob.sha256 for blob in entry.blobs}
            for path, sha256 in {self.catalogue_path(entry): entry.sha256, **files}.items():
                if not disk.has_digest(path, sha256):
                    raise IntegrityError(
                        f"{path} is missing, or has changed since {entry.label} was signed.", again
                    )
            found.append(entry)
        return found

    def upload(self, store: BlobStore, entries: Sequence[ModelEntry]) -> None:
        """Put the weights that it lacks in the licence service's store."""
        for entry in entries:
            for blob in entry.blobs:
                if store.size(entry.key, blob.sha256) == blob.size:
                    continue
                if (path := self.blob_path(blob.sha256)).is_file():
                    store.put(entry.key, blob.sha256, path, self._reporter)
                else:
                    self._reporter.warn(
                        f"{store.location} lacks a file of {entry.label}, and this state has no "
                        "copy. Release from the state that added it."
                    )

    def _keep(self, file: PackagedFile, source: Path, private: bool) -> Blob:
        path = self.blob_path(file.sha256)
        if not disk.has_digest(path, file.sha256):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            label = f"Copying {source.name}"
            try:
                download(LocalFile(source), path, file.size, file.sha256, self._reporter, label)
            except IntegrityError as cause:
                raise InputError(f"{source} changed while being added.", "Add it again.") from cause
            sync(path)
        whole = private or file.size <= PART_BYTES
        return Blob(file.size, file.sha256, () if whole else tuple(_parts(path, file.size)))

    def _entry_path(self, entry: ModelEntry) -> Path:
        return self._folder / f"{entry.key}-{entry.version}.entry.json"


def note_for_service(index: Index) -> ModelNote:
    def files(entries: Sequence[ModelEntry]) -> set[str]:
        return {blob_name(it.key, b.sha256) for it in entries if it.private for b in it.blobs}

    channels: dict[str, tuple[str, ...]] = {}
    for entry in index.offered_models:
        for name in files([entry]):
            channels[name] = tuple(sorted({*channels.get(name, ()), *entry.channels}))
    return ModelNote(
        channels=channels,
        public=tuple(sorted({it.key for it in index.offered_models if not it.private})),
        withdrawn=tuple(sorted(files(index.models) - files(index.offered_models))),
    )


def _parts(path: Path, size: int) -> Iterator[Part]:
    for start in range(0, size, PART_BYTES):
        part = Slice(LocalFile(path), start, min(PART_BYTES, size - start))
        yield Part(part.size, sha256_of(part))
