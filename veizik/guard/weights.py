"""Finds the files that a model runs on in a mode, and checks every byte of them."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from veizik.guard.refusals import Refusals
from veizik.model.choice import Choice, choose_projector, choose_to_run
from veizik.model.gguf_header import Header
from veizik.model.lookup import KnownModels
from veizik.model.model import CHECKPOINT, Converted, Model, Variant, with_role
from veizik.model.modes import Mode, mode_for
from veizik.model.scan import scan
from veizik_installer.weights.digest_cache import DigestCache

_LOG = logging.getLogger(__name__)

Vision = Literal["no", "if-present", "required"]


class Weights(Struct, frozen=True):
    model: Variant
    header: Header
    projector: Variant | None
    local: bool  # vouched for by an import, and not by a signed catalogue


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
        return choices

    def verify(self) -> Weights:
        """Return the checked weights. Raise IntegrityError if they are unknown or have changed."""
        choices = self.choices()
        checked = {role: self._check(role, choice) for role, choice in choices.items()}
        header, local = self.header(checked["model"]), self._is_local(choices["model"].original)
        if self._vision == "required" and "projector" not in checked:
            raise self._refuse.no_projector(given=self.given is not None)
        for role, variant in checked.items():
            _LOG.debug("The %s runs on the %s weights in %s.", role, variant.type, variant.path)
        real = {role: _with_real_path(variant) for role, variant in checked.items()}
        return Weights(real["model"], header, real.get("projector"), local)

    def require_unchanged(self, original: Variant) -> None:
        if changed := self._changed(original):
            local, given = self._is_local(original), self.given is not None
            raise self._refuse.changed(changed, original, local=local, given=given)

    def header(self, checked: Variant) -> Header:
        """Return the header, unless it would make the engine open a file that was not checked."""
        header = self.store.header(checked)
        if header.parts != len(checked.files):
            raise self._refuse.unpinned_parts(checked, header.parts)
        return header

    def _check(self, role: str, choice: Choice) -> Variant:
        if choice.convert_to:
            raise self._refuse.not_converted(role, choice.convert_to)
        # Weights that the user points at are checked even when an earlier conversion will run.
        if not choice.converted or (self.given and role == "model"):
            self.require_unchanged(choice.original)
        if choice.converted and (changed := self._changed(choice.converted)):
            raise self._refuse.changed_conversion(changed)
        return choice.variant

    def _changed(self, variant: Variant) -> Path | None:
        return next((at for at, file in variant.placed if not self.digests.matches(at, file)), None)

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
        trusted = [*model.variants, *(model.replaces.variants if model.replaces else ())]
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
        found = [it for it in found if paths.count(it.path) == 1 or not self._changed(it)]
        if not with_role("model", found):
            raise self._refuse.unknown(given, files + folders)
        signed = not any(map(self._is_local, found))
        return replace((model.replaces or model) if signed else model, variants=tuple(found))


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
