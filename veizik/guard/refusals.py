"""Words each refusal of a model's weights, with the step that mends it. It decides nothing."""

import os
import shlex
from pathlib import Path

from veizik.model.catalogue import NO_IMPORTS
from veizik.model.lookup import KnownModels
from veizik.model.model import ADAPTER, Local, Model, Repository, Variant
from veizik.model.modes import DEFAULT_MODE, Mode
from veizik.site.folders import POLICY_FILE
from veizik_base.errors import InputError, IntegrityError
from veizik_base.hints import Hint, run


class UnknownWeightsError(IntegrityError):
    """No catalogue or import lists the weights that the user named."""

    path: Path | None = None  # the file or checkpoint, if there is only one


class Refusals:
    def __init__(self, known: KnownModels, model: Model, mode: Mode | None) -> None:
        self._known, self._model, self._key = known, model, model.key
        self._pull = known.store.pull_command(model)
        option = f" --mode {mode.name}" if mode and mode.name != DEFAULT_MODE else ""
        self._pull_mode = type(self._pull)(f"pull {model.key}{option}")

    def missing(self) -> InputError:
        model, key = self._model, self._key
        absent = f"There are no weights for {key} on this machine."
        if isinstance(model.source, Repository):
            return InputError(absent, run(self._pull))
        if not model.imported:
            return InputError(absent, run(self._pull_mode, ", or name them with --weights."))
        if model.base:
            return InputError(
                f"The weights of {model.base.key} that {key} was imported over are no longer here.",
                f"Pull or import {model.base.key} again, and then: {model.import_command}",
            )
        first = model.variants[0]
        parts = [path for each in model.variants for path in each.paths] if first.split else []
        gone = next((path for path in parts if not os.path.isfile(path)), first.path)  # noqa: PTH113
        return InputError(
            f"The weights imported as {key} are no longer at {gone}, "
            "or this account may not read them.",
            "If Ollama or LM Studio has replaced them, run `veizik import --from` again."
            if model.origin
            else f"Name their new place with --weights, or `veizik import {key} PATH`.",
        )

    def no_adapter(self, adapter: Variant) -> InputError:
        return InputError(
            f"The adapter of {self._key} is not at {adapter.path}.",
            "Import it again." if self._model.imported else run(self._pull),
        )

    def no_projector(self, *, given: bool) -> InputError:
        return InputError(
            f"Images and video need the vision projector of {self._key}, which is not here.",
            "Put its mmproj file beside the weights, and import them again if they are yours."
            if given or isinstance(self._model.source, Local)
            else run(self._pull),
        )

    def not_converted(self, role: str, kind: str) -> InputError:
        holder = "The system install" if self._known.store.is_shared(self._key) else "This machine"
        return InputError(
            f"{holder} has no {kind} {role} file of {self._key}.", run(self._pull_mode)
        )

    def changed(self, path: Path, variant: Variant, *, local: bool, given: bool) -> IntegrityError:
        model, key = self._model, self._key
        assert variant.path is not None
        trust = self._how_to_trust(variant.path)
        if isinstance(model.source, Repository) and not given:
            message = f"{path} does not match what was pulled as {key}."
            return IntegrityError(message, run(self._pull, " to repair it."))
        if local and model.base and variant.role != ADAPTER:
            message = f"{path} is not the file of {model.base.key} that {key} was imported over."
            return IntegrityError(message, f"Restore it, or else: {model.import_command}")
        if local:
            hint = trust if given else f"If you trust these: {model.import_command}"
            return IntegrityError(f"{path} does not match what was imported as {key}.", hint)
        pull = self._known.store.command("pull", key)
        return IntegrityError(
            f"{path} does not match the signed catalogue.",
            Hint(pull, f" fetches the catalogue's weights. {trust}")
            if given
            else run(pull, " to repair it."),
        )

    def changed_conversion(self, path: Path) -> IntegrityError:
        return IntegrityError(
            f"The converted weights {path} have changed since they were made.",
            run(self._pull_mode, " to repair it.")
            if self._known.store.is_shared(self._key)
            else "Delete that file. The next start makes it again.",
        )

    def unpinned_parts(self, variant: Variant, parts: int) -> IntegrityError:
        return IntegrityError(
            f"{variant.path} is one of {parts} parts, and not all have a digest.",
            self._how_to_trust(variant.paths[0]),
        )

    def unknown(self, given: Path, found: list[Path]) -> UnknownWeightsError:
        only = found[0] if len(found) == 1 else None
        error = UnknownWeightsError(
            f"The weights at {only or given} match neither the catalogue's {self._key} nor an "
            "import.",
            self._how_to_trust(only or given),
        )
        error.path = only
        return error

    def _how_to_trust(self, path: Path) -> str:
        if self._model.private:
            return "A private model runs only on its publisher's weights."
        if not self._known.catalogue.allow_import:
            return NO_IMPORTS
        if not self._known.store.site.policy.allow_import:
            return f"The policy in {POLICY_FILE} allows only the catalogue's weights."
        return f"If you trust these: veizik import {self._key} {shlex.quote(str(path))}"
