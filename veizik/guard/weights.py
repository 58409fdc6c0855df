"""Finds the files that a model runs on in a mode, checks every byte, and holds the files open.

The engine is given the open files and not their paths, so renaming or deleting one changes nothing.
"""

import hashlib
import logging
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from veizik.guard.refusals import Refusals
from veizik.model.choice import Choice, choose_projector, choose_to_run
from veizik.model.gguf_header import Header, join_headers, read_header
from veizik.model.lookup import KnownModels
from veizik.model.model import ADAPTER, CHECKPOINT, Converted, Model, Variant, with_role
from veizik.model.modes import Mode, mode_for
from veizik.model.scan import scan
from veizik_base.errors import IntegrityError, reading
from veizik_base.platform.open_files import name_of, open_in_use, path_of
from veizik_installer.weights.digest_cache import DigestCache
from veizik_manifests.catalogue import File

_LOG = logging.getLogger(__name__)

Vision = Literal["no", "if-present", "required"]


class WeightsChangedError(IntegrityError):
    """A weights file was written to after its check, so no result from that file counts."""


class _State(Struct, frozen=True):
    written: tuple[int, int]  # size and mtime
    ctime: int
    entry: tuple[object, ...]  # all else that moves ctime: the name, link count, mode and owner

    @classmethod
    def of(cls, descriptor: int) -> "_State":
        it, name = os.fstat(descriptor), name_of(descriptor)
        entry = (name, it.st_nlink, it.st_mode, it.st_uid, it.st_gid)
        return cls((it.st_size, it.st_mtime_ns), it.st_ctime_ns, entry)


class HeldFile:
    """An open weights file, which is closed by `close` or when the last reference to it goes."""

    def __init__(self, path: Path, pin: File, digests: DigestCache) -> None:
        self.path, self.pin, self._digests = path, pin, digests
        with reading(path):
            self._descriptor = open_in_use(path)
            self._release = weakref.finalize(self, os.close, self._descriptor)
            self._release.atexit = False
            self._seen = _State.of(self._descriptor)
        self._changed, self._hashed_ctime = False, self._seen.ctime
        self._lock, self._hashing = threading.Lock(), threading.Lock()

    @property
    def open_path(self) -> Path:
        if not self._release.alive:  # Another file may have its descriptor by now.
            raise ValueError(f"{self.path} has been closed.")
        return path_of(self._descriptor)

    def matches(self) -> bool:
        return self._digests.matches_open(self.path, self._descriptor, self.pin)

    def require_unchanged(self) -> None:
        while self._needs_hashing():
            self._hash()

    def is_settled(self) -> bool:
        if (needed := self._needs_hashing()) and not self._hashing.locked():
            threading.Thread(target=self._hash, daemon=True).start()
        return not needed

    def _needs_hashing(self) -> bool:
        """Raise if the file was written to. A rename or the like could hide a write."""
        with self._lock:
            try:
                if self._release.alive and not self._changed and self._was_written():
                    self._changed = True
            except OSError:  # A network disk forgets a file that another machine replaces.
                self._changed = True
            needed = self._release.alive and self._seen.ctime != self._hashed_ctime
        if self._changed:
            raise WeightsChangedError(
                f"{self.path} changed while it was in use, so the result can't be trusted.",
                "Start again once the file is whole. To replace weights that are in use, write a "
                "new file and rename it.",
            )
        return needed

    def close(self) -> None:
        with self._lock:
            self._release()

    def _was_written(self) -> bool:
        then, now = self._seen, _State.of(self._descriptor)
        if now.ctime == then.ctime:
            return now.written != then.written
        time.sleep(0.01)  # A rename moves ctime a moment before the name.
        self._seen = now = _State.of(self._descriptor)
        # The bytes and mtime may have been put back, after the engine had read other bytes.
        return now.written != then.written or now.entry == then.entry

    def _hash(self) -> None:
        with self._hashing:
            ctime, same = self._seen.ctime, False
            with suppress(OSError):
                with self._lock:
                    if self._changed or ctime == self._hashed_ctime or not self._release.alive:
                        return
                    copy = os.dup(self._descriptor)  # `close` need not wait for the hash.
                with FileIO(copy):
                    same = self._digests.still_matches(copy, self.pin)
            if same:
                self._hashed_ctime = ctime
            else:
                self._changed = True


def by_name(files: Iterable[HeldFile]) -> dict[str, Path]:
    """Return the open files by name, since the engine finds a split model's parts by name."""
    return {file.path.name: file.open_path for file in files}


class Held(Struct, frozen=True):
    """Files that were opened and then checked."""

    files: tuple[HeldFile, ...]

    def require_unchanged(self) -> None:
        """Raise WeightsChangedError, now and ever after, if a file's content may have changed.

        This takes microseconds, but hashes a file again after a rename, a deletion or a chmod.
        """
        for file in self.files:
            file.require_unchanged()

    def is_settled(self) -> bool:
        """Raise as `require_unchanged` does, but never wait: return False while a thread hashes."""
        settled = [file.is_settled() for file in self.files]
        return all(settled)

    def close(self) -> None:
        """Let go of the files once no engine runs on them. Later checks repeat the last result."""
        for file in self.files:
            file.close()

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check after a block. A change replaces the block's error, as the likely cause of it."""
        try:
            yield
        except Exception:
            self.require_unchanged()
            raise
        self.require_unchanged()


class Weights(Held, frozen=True):
    model: Variant
    header: Header  # with the adapter's tensors, which take memory too
    projector: Variant | None
    adapter: Variant | None
    local: bool  # vouched for by an import, and not by a signed catalogue

    @property
    def sha256(self) -> str:
        """A digest of the weights that decide a text: the model's own, unless it has an adapter."""
        both = self.adapter and f"{self.model.sha256} {self.adapter.sha256}".encode()
        return hashlib.sha256(both).hexdigest() if both else self.model.sha256

    @property
    def model_files(self) -> tuple[HeldFile, ...]:
        return self.files[: len(self.model.files)]

    @property
    def projector_files(self) -> tuple[HeldFile, ...]:
        return self.files[len(self.model.files) : -1 if self.adapter else None]

    @property
    def adapter_files(self) -> tuple[HeldFile, ...]:
        return self.files[-1:] if self.adapter else ()


class WeightsCheck:
    """Checks the weights of one model, taken from the path `given` if there is one."""

    def __init__(
        self,
        known: KnownModels,
        digests: DigestCache,
        model: Model,
        mode: Mode | None,
        given: Path | None = None,
        vision: Vision = "if-present",
    ) -> None:
        self.store, self.digests, self.model, self.given = known.store, digests, model, given
        self.mode, self._named_mode = mode_for(mode, model.kind), mode
        self._vision = vision if model.sees else "no"
        self._refuse = Refusals(known, model, mode)

    def choices(self) -> dict[str, Choice]:
        """Return the choice for each role. Raise InputError if the weights are not here."""
        found, converted = self._found, self.store.converted(self.model.key)
        users_own = self.given.is_file() if self.given else self.model.imported
        if not (choice := choose_to_run(found, converted, self._named_mode, users_own=users_own)):
            raise self._refuse.missing()
        choices = {"model": choice}
        if self._vision != "no" and (projector := choose_projector(found.variants, converted)):
            choices["projector"] = projector
        if adapter := found.adapter or self.model.adapter:
            if not adapter.present:
                raise self._refuse.no_adapter(adapter)
            choices[ADAPTER] = Choice(adapter)
        return choices

    def verify(self) -> Weights:
        """Return the checked weights. Raise IntegrityError if they are unknown or have changed."""
        choices = self.choices()
        held = {role: self._check(role, choice) for role, choice in choices.items()}
        checked = {role: choice.variant for role, choice in choices.items()}
        roles = [role for role in checked if role != "projector"]
        header = join_headers([self.header(checked[role], held[role]) for role in roles])
        local = self._is_local(choices["model"].original)
        if self._vision == "required" and "projector" not in checked:
            raise self._refuse.no_projector(given=self.given is not None)
        for role, variant in checked.items():
            _LOG.debug("The %s runs on the %s weights in %s.", role, variant.type, variant.path)
        real = {role: _with_real_path(variant) for role, variant in checked.items()}
        files = tuple(file for each in held.values() for file in each.files)
        return Weights(
            files, real["model"], header, real.get("projector"), real.get(ADAPTER), local
        )

    def hold(self, original: Variant) -> Held:
        """Open and check a variant's files. Raise IntegrityError unless they are as pinned."""
        held = self._open(original)
        if changed := _first_changed(held):
            local, given = self._is_local(original), self.given is not None
            raise self._refuse.changed(changed, original, local=local, given=given)
        return held

    def header(self, checked: Variant, held: Held) -> Header:
        """Return the header, unless it would make the engine open a file that was not checked."""
        if not (header := self.store.cached_header(checked.sha256)):
            with held.unchanged():
                header = join_headers([read_header(file.open_path) for file in held.files])
            self.store.save_header(checked.sha256, header)
        if header.parts != len(checked.files):
            raise self._refuse.unpinned_parts(checked, header.parts)
        return header

    def _check(self, role: str, choice: Choice) -> Held:
        if choice.convert_to:
            raise self._refuse.not_converted(role, choice.convert_to)
        if not choice.converted:
            return self.hold(choice.original)
        # Weights that the user points at are checked even when an earlier conversion will run.
        if self.given and role == "model":
            self.hold(choice.original)
        held = self._open(choice.converted)
        if changed := _first_changed(held):
            raise self._refuse.changed_conversion(changed)
        return held

    def _open(self, variant: Variant) -> Held:
        return Held(tuple(HeldFile(path, pin, self.digests) for path, pin in variant.placed))

    def _matches(self, variant: Variant) -> bool:
        return all(self.digests.matches(path, pin) for path, pin in variant.placed)

    def _is_local(self, variant: Variant) -> bool:
        digest = variant.original if isinstance(variant, Converted) else variant.sha256
        return self.model.imported and any(each.sha256 == digest for each in self.model.variants)

    @cached_property
    def _found(self) -> Model:
        """The model, with only the trusted variants whose sizes match files under `given`."""
        model, given = self.model, self.given
        if given is None:
            return model
        files, folders = scan(given)
        # The weights under another adapter, or under none, would be another model.
        namesake = model.replaces if model.replaces and not model.replaces.adapter else None
        trusted = [*model.variants, *(namesake.variants if namesake and not model.adapter else ())]
        if given.is_file():  # Users see converted files in `models`.
            originals = {each.sha256 for each in trusted}
            trusted += [it for it in self.store.converted(model.key) if it.original in originals]
        ggufs = [each for each in trusted if each.type != CHECKPOINT]
        found = _same_size(files, ggufs)
        found += _same_size(folders, [each for each in trusted if each.type == CHECKPOINT])
        if self._vision != "no" and given.is_file():
            found += _same_size(sorted(given.parent.glob("*.gguf")), with_role("projector", ggufs))
        # A fine-tune has the size of its base, so a file that matches both is told by its digest.
        paths = [each.path for each in found]
        found = [it for it in found if paths.count(it.path) == 1 or self._matches(it)]
        if with_role(ADAPTER, found) and not with_role("model", found):
            found += [each for each in model.variants if each.role != ADAPTER]
        if not with_role("model", found):
            raise self._refuse.unknown(given, files + folders)
        signed = not any(map(self._is_local, found))
        return replace((model.replaces or model) if signed else model, variants=tuple(found))


def _first_changed(held: Held) -> Path | None:
    return next((file.path for file in held.files if not file.matches()), None)


def _same_size(paths: list[Path], trusted: list[Variant]) -> list[Variant]:
    distinct = {each.sha256: each for each in reversed(trusted)}.values()
    placed = (replace(each, path=path) for path in paths for each in distinct)
    return [it for it in placed if it.present and _has_sizes(it)]


def _has_sizes(variant: Variant) -> bool:
    return all(path.stat().st_size == file.size for path, file in variant.placed)


def _with_real_path(variant: Variant) -> Variant:
    path = variant.paths[0]
    # The engine finds the other parts by the first one's name, so a link must keep that name.
    real = path.parent.resolve() / path.name if variant.split else path.resolve()
    return replace(variant, path=real)
