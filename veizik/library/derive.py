"""Makes a mode's GGUF file, or a projector, from an original that has just been checked."""

import shutil
import tempfile
from pathlib import Path

from msgspec.structs import replace

from veizik.guard.engine import CheckedEngine
from veizik.library import convert
from veizik.library.convert import conversion
from veizik.library.convert.checkpoint import Checkpoint, open_checkpoint
from veizik.library.originals import CHECKPOINT, PinnedWeights
from veizik.library.store import Derived, WeightsStore
from veizik.library.writing import write_model
from veizik.model.gguf_header import read_header
from veizik_base.disk import FullError
from veizik_base.files import sync
from veizik_base.locks import locked
from veizik_base.report import Reporter


def derive(
    engine: CheckedEngine,
    store: WeightsStore,
    key: str,
    original: PinnedWeights,
    role: str,
    kind: str,
    reporter: Reporter,
) -> Derived:
    """Make the file in the cache, record its digest, and return the record."""
    folder = store.derived_folder
    with locked(folder, reporter, mode=0o777):
        made_before = {(m.source, m.file.role, m.file.type): m for m in store.derived(key)}
        earlier = made_before.get((original.id, role, kind))
        if earlier and not earlier.outdated(original):
            return earlier  # Another process made it while this one waited.
        for abandoned in folder.glob(".making-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=".making-", dir=folder) as scratch:
            stem = key.replace(":", "-")  # Some file systems have no colons.
            output = Path(scratch) / f"{stem}-{'projector' if role == 'projector' else kind}.gguf"
            source = _open(original, Path(scratch, "checkpoint"))
            try:
                if role == "projector" and isinstance(source, Checkpoint):
                    conversion.convert_projector(source, output, reporter)
                else:
                    write_model(source, output, kind, lambda: engine, reporter)
            except FullError as error:
                hint = "Free some space, or set VEIZIK_CACHE to a folder on another disk."
                raise FullError(error.message, hint) from error
            pin = store.digest_cache(reporter).pin(output)
            mtp = read_header(output).mtp
            # Named by content, since homes that share a cache each keep their own record.
            path = folder / f"{output.stem}-{pin.sha256[:12]}.gguf"
            sync(output)
            output.replace(path)
        file = PinnedWeights((replace(pin, name=path.name),), kind, role, mtp, path=path)
        made = Derived(original.id, convert.VERSION, file)
        store.save_derived(key, made)
        if earlier and earlier.file.path != path:
            store.delete_derived(earlier)
        return made


def _open(original: PinnedWeights, scratch: Path) -> Checkpoint | Path:
    """Return a GGUF file's path, or open a checkpoint through links to its pinned files alone."""
    if original.type != CHECKPOINT:
        return original.files[0][0]
    for path, pin in original.files:
        (scratch / pin.name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / pin.name).symlink_to(path)
    return open_checkpoint(scratch)
