"""Makes a mode's GGUF file, or a projector, from a variant that has just been checked."""

import logging
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from veizik.guard.engine import CheckedEngine
from veizik.guard.weights import Held, WeightsCheck, by_name
from veizik.library.convert import conversion
from veizik.library.convert.checkpoint import Checkpoint, open_checkpoint
from veizik.library.deletion import Remover
from veizik.library.writing import write_model
from veizik.model.gguf_header import read_header
from veizik.model.model import CHECKPOINT, Converted, Variant
from veizik.model.store import CONVERTER_VERSION
from veizik_base.disk import FullError
from veizik_base.errors import IntegrityError
from veizik_base.platform.files import move, sync
from veizik_base.platform.layouts import HERE
from veizik_base.platform.locks import locked
from veizik_base.platform.open_files import link_all
from veizik_base.report import Reporter

_LOG = logging.getLogger(__name__)


def derive(
    engine: CheckedEngine,
    check: WeightsCheck,
    original: Variant,
    held: Held,
    role: str,
    kind: str,
    reporter: Reporter,
) -> None:
    """Make the file in the cache, and record its digest."""
    _LOG.debug("No %s file is here, so one is made from %s.", kind, original.path)
    store, key = check.store, check.model.key
    folder = store.converted_folder
    with locked(folder, reporter, mode=0o777):
        made_before = {(it.original, it.role, it.type): it for it in store.all_converted(key)}
        earlier = made_before.get((original.sha256, role, kind))
        if earlier and earlier.converter == CONVERTER_VERSION:
            return  # Another process made it while this one waited.
        if twin := _made_for_another(check, original, role, kind):
            store.save_converted(key, twin)
            return
        for abandoned in folder.glob(".making-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=".making-", dir=folder) as scratch:
            stem = HERE.file_name(key.replace(":", "-"))  # Some file systems have no colons.
            output = Path(scratch) / f"{stem}-{'projector' if role == 'projector' else kind}.gguf"
            try:
                with held.unchanged():
                    source = _open(original, held, Path(scratch, "source"))
                    if role == "projector" and isinstance(source, Checkpoint):
                        conversion.convert_projector(source, output, reporter)
                    else:
                        write_model(store.site, source, output, kind, lambda: engine, reporter)
            except FullError as error:
                hint = "Free some space, or set VEIZIK_CACHE to a folder on another disk."
                raise FullError(error.message, hint) from error
            file, mtp = check.digests.pin(output), read_header(output).mtp
            # Named by content, since accounts that share a cache each keep their own record.
            path = folder / f"{output.stem}-{file.sha256[:12]}.gguf"
            sync(output)
            move(output, path)
        files = (replace(file, name=path.name),)
        made = Converted(
            files, kind, role, mtp, path, original=original.sha256, converter=CONVERTER_VERSION
        )
        store.save_converted(key, made)
        if earlier and earlier.path != path:
            Remover(store).delete(earlier)


def _made_for_another(
    check: WeightsCheck, original: Variant, role: str, kind: str
) -> Converted | None:
    """Return the same conversion if another model has it, as an adapter's base may."""
    store = check.store
    for key in (key for key in store.recorded() if not store.is_shared(key)):
        with suppress(IntegrityError):
            for it in store.converted(key):
                same = (it.original, it.role, it.type) == (original.sha256, role, kind)
                if same and check.digests.matches(*it.placed[0]):
                    return it
    return None


def _open(original: Variant, held: Held, scratch: Path) -> Checkpoint | Path:
    """Return a GGUF file's path or an open checkpoint, through links to the checked files alone."""
    if original.type == CHECKPOINT:
        files = {
            it.pin.name: it.open_path
            for it in sorted(held.files, key=lambda it: "/" in it.pin.name)
        }
        checkpoint = open_checkpoint(folder := link_all(scratch, files).parent)
        # Where there are no links, the folder is the user's own, and may hold more.
        if unchecked := {*checkpoint.files} - {folder / name for name in files}:
            raise IntegrityError(f"{min(unchecked)} is not a file of this model.", "Move it away.")
        return checkpoint
    return link_all(scratch, by_name(held.files))
