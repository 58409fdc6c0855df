"""Finds the files that a model runs on in a mode, and checks every byte of them."""

import logging
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NoReturn

from veizik.guard.engine import CheckedEngine
from veizik.library.choice import Choice, as_given, as_published, choose, choose_projector
from veizik.library.library import NO_IMPORTS, Entry, originals_of
from veizik.library.originals import CHECKPOINT, PinnedWeights, import_command
from veizik.library.scan import scan
from veizik.library.store import Derived, WeightsStore
from veizik.model.gguf_header import Header, read_header
from veizik.model.modes import DEFAULT_MODE, Mode, mode_for
from veizik.site.config import load_policy
from veizik.site.home import POLICY_FILE
from veizik_base.errors import InputError, IntegrityError
from veizik_base.report import Reporter
from veizik_installer.weights.digest_cache import Pin

_LOG = logging.getLogger(__name__)

Vision = Literal["no", "if-present", "required"]


@dataclass(frozen=True)
class CheckedFile:
    """A file, or a split model: its first part, its whole size, and a digest of all its parts."""

    path: Path
    size: int
    sha256: str
    type: str


@dataclass(frozen=True)
class Weights:
    model: CheckedFile
    header: Header
    projector: CheckedFile | None
    local: bool  # trusted by an import, not by the catalogue


class Resolver:
    """Finds and checks the weights of one model, and derives the mode's type if it is missing."""

    def __init__(
        self,
        engine: CheckedEngine,
        store: WeightsStore,
        entry: Entry,
        reporter: Reporter,
        *,
        quick: bool = False,
        checked: Iterable[tuple[Path, Pin]] = (),
    ) -> None:
        self._engine, self._store, self._entry, self._reporter = engine, store, entry, reporter
        self._key = entry.model.key
        self._digests = store.digest_cache(reporter, quick=quick)
        self._derived = store.derived(self._key)
        self._checked = set(checked)  # files that this command has already hashed

    def resolve(
        self, mode: Mode, given: Path | None, *, mode_named: bool, vision: Vision
    ) -> Weights:
        """Return the checked weights, taken from the path `given` if there is one.

        A single GGUF file that the user chose runs as it is, unless a mode was named too. Raise
        InputError if there are no weights, and IntegrityError if they are unknown or have changed.
        """
        mode = mode_for(mode, self._entry.model.kind)
        originals = (
            self._match_under(given, vision) if given else originals_of(self._entry, self._store)
        )
        users_own = given.is_file() if given else bool(self._entry.imported)
        choice = as_given(originals) if users_own and not mode_named else None
        if not mode_named:
            choice = choice or as_published(mode, originals)
        choice = choice or choose(mode, originals, self._derived)
        if choice is None:
            self._refuse_missing(mode)
        file = self._prepare(choice, "model", mode, named=given is not None)
        model, header = _checked_file(file), self._header(file)
        _LOG.debug("Mode %s runs on the %s weights in %s.", mode.name, model.type, model.path)
        if not choice.exact:
            fetch = f" `veizik pull {self._key} --mode {mode.name}` gets its own."
            self._reporter.note(
                f"Mode {mode.name} has no {mode.types[0]} weights here, so it runs its settings "
                f"on the {model.type} weights.{fetch if choice.original.hub else ''}"
            )
        projector = None
        if vision != "no" and (vision_choice := choose_projector(originals, self._derived)):
            projector = _checked_file(self._prepare(vision_choice, "projector", mode, named=False))
            _LOG.debug("The vision projector is %s.", projector.path)
        elif vision == "required":
            raise InputError(
                f"Images and video need the vision projector of {self._key}, which is not here.",
                "Put its mmproj file beside the weights, and import them again if they are yours."
                if given or not (choice.original.listed or self._entry.revision)
                else f"Run `{self._entry.pull_command}`.",
            )
        return Weights(model, header, projector, local=not choice.original.listed)

    def _match_under(self, given: Path, vision: Vision) -> list[PinnedWeights]:
        """Return the trusted weights whose sizes match files at or under `given`."""
        files, folders = scan(given)
        trusted = self._entry.trusted
        sources = {original.id: original for original in trusted}
        for made in self._derived:
            source = sources.get(made.source)
            if source and given.is_file():  # Users see derived files in `models`.
                trusted.append(replace(made.file, hub=source.hub, packaged=source.packaged))
        found = [match for path in files for match in self._same_size(path, trusted)]
        found += [
            placed
            for folder in folders
            for placed in (replace(o, path=folder) for o in trusted if o.type == CHECKPOINT)
            if all(_size(path) == pin.size for path, pin in placed.files)
        ]
        if vision != "no" and given.is_file():
            projectors = [original for original in trusted if original.role == "projector"]
            for path in sorted(given.parent.glob("*.gguf")):
                found += self._same_size(path, projectors)
        # A fine-tune has the size of its base, so a file that matches both is told by its digest.
        paths = [original.path for original in found]
        found = [o for o in found if paths.count(o.path) == 1 or self._changed(o) is None]
        if not any(original.role == "model" for original in found):
            self._refuse_unknown(files, folders, given)
        return found

    @staticmethod
    def _same_size(path: Path, trusted: list[PinnedWeights]) -> list[PinnedWeights]:
        placed = {o.id: replace(o, path=path) for o in reversed(trusted) if o.type != CHECKPOINT}
        return [o for o in placed.values() if all(_size(at) == pin.size for at, pin in o.files)]

    def _prepare(self, choice: Choice, role: str, mode: Mode, *, named: bool) -> PinnedWeights:
        """Check the chosen weights, derive a file from them if need be, and return what to run."""
        original, made = choice.original, choice.derived
        shared = choice.derive and self._store.is_shared(self._key)
        if shared:
            made = self._made_by_administrator(choice, role, mode)
        # Weights that the user points at are checked even when an earlier conversion will run.
        if (named or made is None) and (changed := self._changed(original)):
            self._refuse_changed(changed, original, named)
        if choice.derive and not shared:
            _LOG.debug("No %s file is here, so one is made from %s.", choice.derive, original.path)
            from veizik.library.derive import derive

            if original.type != CHECKPOINT:
                self._header(original)  # The quantiser follows a split as the engine does.
            made = derive(
                self._engine, self._store, self._key, original, role, choice.derive, self._reporter
            )
        if made and (changed := self._changed(made.file)):
            raise IntegrityError(
                f"The converted weights {changed} have changed since they were made.",
                f"Run `{_pull_command(self._key, mode)}` to repair it."
                if self._store.is_shared(self._key)
                else "Delete that file. The next start makes it again.",
            )
        if made and made.outdated(original):
            how = f"put the checkpoint back in {original.path}"
            if shared:
                how = f"run `{_pull_command(self._key, mode)}`"
            self._reporter.warn(
                f"An older converter made {made.file.path}. To have it made again, {how}."
            )
        return made.file if made else original

    def _made_by_administrator(self, choice: Choice, role: str, mode: Mode) -> Derived:
        """Return an older converter's file, since an account makes no copy of shared weights."""
        wanted = (choice.original.id, role, choice.derive)
        for made in self._derived:
            if (made.source, made.file.role, made.file.type) == wanted:
                return made
        raise InputError(
            f"The system install has no {choice.derive} {role} file of {self._key}.",
            f"Run `{_pull_command(self._key, mode)}`.",
        )

    def _header(self, checked: PinnedWeights) -> Header:
        """Return the header, unless it would make the engine open a file that was not checked."""
        header = self._store.header(checked)
        if header.parts != len(checked.pins):
            raise IntegrityError(
                f"{checked.path} is one of {header.parts} parts, and not all have a digest.",
                self._how_to_trust(checked.files[0][0]),
            )
        return header

    def _changed(self, original: PinnedWeights) -> Path | None:
        for path, pin in original.files:
            if (path, pin) not in self._checked and not self._digests.matches(path, pin):
                return path
            self._checked.add((path, pin))
        return None

    def _refuse_changed(self, path: Path, original: PinnedWeights, named: bool) -> NoReturn:
        assert original.path is not None
        trust = self._how_to_trust(original.path)
        if self._entry.revision and not named:
            raise IntegrityError(
                f"{path} does not match what was pulled as {self._key}.",
                f"Run `{self._entry.pull_command}` to repair it.",
            )
        if not original.listed:
            if not named:
                trust = f"If you trust these: {import_command(self._key, self._entry.imported)}"
            raise IntegrityError(f"{path} does not match what was imported as {self._key}.", trust)
        repair = f"`veizik pull {self._key}` fetches the catalogue's weights."
        raise IntegrityError(
            f"{path} does not match the signed catalogue.",
            f"{repair} {trust}" if named else f"Run `veizik pull {self._key}` to repair it.",
        )

    def _refuse_unknown(self, files: list[Path], folders: list[Path], given: Path) -> NoReturn:
        """Raise IntegrityError for unknown weights, or InputError if they can't even be read."""
        if len(files) + len(folders) == 1:
            if folders:
                from veizik.library.convert.checkpoint import open_checkpoint

                open_checkpoint(folders[0])
            else:
                read_header(files[0])
            given = (files + folders)[0]
        raise IntegrityError(
            f"The weights at {given} match neither the catalogue's {self._key} nor an import.",
            self._how_to_trust(given),
        )

    def _how_to_trust(self, path: Path) -> str:
        if self._entry.model.private:
            return "A private model runs only on its publisher's weights."
        if not self._engine.catalogue.allow_import:
            return NO_IMPORTS
        if (policy := load_policy()) and not policy.allow_import:
            return f"The policy in {POLICY_FILE} allows only the catalogue's weights."
        return f"If you trust these: veizik import {self._key} {shlex.quote(str(path))}"

    def _refuse_missing(self, mode: Mode) -> NoReturn:
        if self._entry.revision:
            raise InputError(
                f"There are no weights for {self._key} on this machine.",
                f"Run `{self._entry.pull_command}`.",
            )
        if imported := self._entry.imported:
            paths = [path for original in imported for path, _ in original.files]
            gone = next((p for p in paths if imported[0].split and _size(p) is None), None)
            raise InputError(
                f"The weights imported as {self._key} are no longer at {gone or imported[0].path}, "
                "or this account may not read them.",
                "If Ollama or LM Studio has replaced them, run `veizik import --from` again."
                if self._entry.origin
                else f"Name their new place with --weights, or `veizik import {self._key} PATH`.",
            )
        raise InputError(
            f"There are no weights for {self._key} on this machine.",
            f"Run `{_pull_command(self._key, mode)}`, or name them with --weights.",
        )


def _pull_command(key: str, mode: Mode) -> str:
    return f"veizik pull {key}{'' if mode.name == DEFAULT_MODE else f' --mode {mode.name}'}"


def _checked_file(file: PinnedWeights) -> CheckedFile:
    path = file.files[0][0]
    # The engine finds the other parts by the first one's name, so a link must keep that name.
    real = path.parent.resolve() / path.name if file.split else path.resolve()
    return CheckedFile(real, file.size, file.id, file.type)


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None
