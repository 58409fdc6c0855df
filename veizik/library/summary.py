"""Describes a model for `models` and `show`. The keys are those of their JSON."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from veizik.guard.lease import lease_records
from veizik.guard.permission import licensed_as
from veizik.model.choice import downloads
from veizik.model.gguf_header import read_header
from veizik.model.lookup import KnownModels
from veizik.model.model import CHECKPOINT, Model, Repository
from veizik.model.modes import MODES, Mode
from veizik.model.settings import settings_table
from veizik.model.templates import chosen_template, mentions_tools
from veizik.prompt.thinking import cannot_think
from veizik_base.errors import InputError, IntegrityError, MachineError, VeizikError
from veizik_base.hints import sentences
from veizik_base.report import Reporter
from veizik_installer.store import Store


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The fields are the keys of `models --json`."""

    key: str
    name: str
    kind: str
    version: str | None
    private: bool
    covered: bool | None  # by this device's licence, or None if there is no lease
    withdrawn: bool
    weights: list[str]
    types: list[str]
    bytes: int
    local: bool
    vision: bool
    video: bool
    thinking: bool | None
    licence: str | None
    architecture: str
    context: int | None
    download_bytes: int | None
    origin: str | None
    revision: str | None
    base: str | None  # the model under an adapter


class Summaries:
    def __init__(self, known: KnownModels) -> None:
        self._known, site = known, known.store.site
        self._installed, self._lease = Store(site.data).installed(), None
        with suppress(VeizikError):  # `status` reports what is wrong with the lease.
            if self._installed:
                self._lease = lease_records(site, self._installed).standing(remember=False).lease

    def all(self, reporter: Reporter) -> list[ModelInfo]:
        found = []
        for model in self._known.named:
            try:
                found.append(self.of(self._known.get(model.key)))
            except (IntegrityError, MachineError) as error:
                reporter.warn(sentences(f"{model.key} is left out.", error.message, error.hint))
        return found

    def of(self, model: Model) -> ModelInfo:
        here, source = self._known.store.here(model), model.source
        # For other models only the chat template knows, and reading that takes the engine.
        thinking_is_known = model.thinking is not None or cannot_think(model)
        return ModelInfo(
            key=model.key,
            name=model.name,
            kind=model.kind,
            version=model.version or None,
            private=model.private,
            covered=self.covered(model),
            withdrawn=bool(self.withdrawal(model)),
            weights=[str(each.path) for each in here],
            types=[each.type if each.role == "model" else each.role for each in here],
            bytes=sum(each.size for each in here),
            local=model.imported,
            vision=model.sees,
            video="--video" in model.options,
            thinking=model.thinking is not None if thinking_is_known else None,
            licence=model.licence or None,
            architecture=model.architecture,
            context=_context(model),
            download_bytes=_download_size(model, None),
            origin=model.origin or None,
            revision=source.revision if isinstance(source, Repository) else None,
            base=model.base.key if model.base else None,
        )

    def covered(self, model: Model) -> bool | None:
        if self._lease is None:
            return None
        return all(map(self._lease.covers, licensed_as(model, self._known.catalogue)))

    def withdrawal(self, model: Model) -> str:
        """Return why the model's version may not run, or "" if it may."""
        if not (installed := self._installed):
            return ""
        reasons = (installed.withdrawals.reason(installed.model_id(*it)) for it in model.versions)
        return next(filter(None, reasons), "")


def details(name: str, known: KnownModels) -> dict[str, Any]:
    """Return the summary, with each mode's download and each file that is here."""
    model = known.find(name)
    modes = {} if model.imported else MODES
    return asdict(Summaries(known).of(model)) | {
        "tools": _takes_tools(model, known),
        "settings": settings_table(known.config, name, model),
        "mode_download_bytes": {name: _download_size(model, mode) for name, mode in modes.items()},
        "files": [
            {
                "path": str(path),
                "type": each.type,
                "role": each.role,
                "size": file.size,
                "sha256": file.sha256,
            }
            for each in known.store.here(model)
            for path, file in each.placed
        ],
    }


def _takes_tools(model: Model, known: KnownModels) -> bool | None:
    """Return whether the chat template tells the model of tools, or None if that is not known."""
    if template := chosen_template(model):
        return mentions_tools(template)
    for each in known.store.here(model):
        if each.role == "model":
            with suppress(InputError):  # A checkpoint is not a GGUF file yet.
                return mentions_tools(read_header(each.paths[0]).chat_template)
    return model.architecture.startswith("qwen35") or None


def _context(model: Model) -> int | None:
    """Return the most tokens that the model was trained to hold, if that is known."""
    context = model.shape.get("max_seq_length", model.shape.get("max_position_embeddings"))
    if context is None and model.imported and model.variants[0].type != CHECKPOINT:
        with suppress(InputError):  # An import's record may lack it.
            context = read_header(model.variants[0].paths[0]).number("context_length")
    return context if context and isinstance(context, int) else None


def _download_size(model: Model, mode: Mode | None) -> int | None:
    return sum(each.size for each in downloads(model, mode)) or None
