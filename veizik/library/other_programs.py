"""Finds the models that Ollama and LM Studio have stored, and imports them."""

import os
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from msgspec.structs import replace

from veizik.library import importing, layout
from veizik.library.adapters import read_adapter
from veizik.library.deletion import Remover
from veizik.library.importing import Found
from veizik.library.modelfile import MODELFILE_LAYERS, read_modelfile
from veizik.library.trial import UnloadableError
from veizik.model.gguf_header import read_header
from veizik.model.lookup import KnownModels
from veizik.model.model import Local, Model
from veizik.model.store import WeightsStore
from veizik_base.errors import InputError, IntegrityError, NotAllowedError, UsageError
from veizik_base.files import read_text
from veizik_base.report import Reporter
from veizik_base.schema import DIGEST, JsonReader, Schema, matching

Program = Literal["ollama", "lmstudio"]
_Read = tuple[list[Found], dict[str, Any], list[str]]  # files, settings, and what is left out
_Reader = Callable[["_Files"], _Read]
_Stored = tuple[str, _Reader]  # with that model's name in its program

_MAX_JSON_BYTES = 1 << 20
_LAYER = "application/vnd.ollama.image."
# Ollama's installer makes an account for its service, which keeps its models here.
_OLLAMA_SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")
_OLLAMA_HOSTS = ("registry.ollama.ai", "ollama.com")
_KNOWN_LAYERS = ("model", "projector", "adapter", "license", *MODELFILE_LAYERS)
_ONLY_OLLAMA = (
    "It is in a form that only Ollama loads. `veizik pull OWNER/REPO` fetches a standard GGUF file "
    "from Hugging Face."
)
_Json = TypeVar("_Json")


class _OllamaBlob(Schema, frozen=True, rename="camel"):
    digest: Annotated[str, matching(f"(sha256:)?{DIGEST.pattern}", "a SHA-256")]
    media_type: str = ""
    format: str = "gguf"
    runner: str = ""

    def path(self, folder: Path) -> Path:
        return folder / "blobs" / f"sha256-{self.digest.removeprefix('sha256:')}"


class _OllamaManifest(Schema, frozen=True):
    manifests: tuple[_OllamaBlob, ...] = ()
    layers: tuple[_OllamaBlob, ...] = ()


class _LmStudioSettings(Schema, frozen=True, rename="camel"):
    downloads_folder: str


def import_from(
    known: KnownModels,
    program: Program,
    folder: Path | None,
    reporter: Reporter,
    *,
    copy: bool = False,
) -> list[Model]:
    """Import every model that can run, warn of each other one, and drop those that have gone."""
    importing.require_imports_allowed(known)
    title, usual_folders, models_in, folder_of = _PROGRAMS[program]
    folders = [folder, folder / "models"] if folder else usual_folders()
    stored: dict[str, _Reader] = {}
    for origin, read in chain.from_iterable(map(models_in, folders)):
        stored.setdefault(origin, read)  # Where two folders have a model, the first one counts.
    store, models, refusal = known.store, [], None
    files = _Files(store, reporter)
    for origin, read in stored.items():
        try:
            key = importing.free_name(known, Local(origin))
            earlier = store.imported(key)
            copied = earlier and earlier.variants[0].paths[0].is_relative_to(store.copies_folder)
            found, settings, left_out = read(files)
            imported = replace(importing.as_model(key, found, Local(origin)), settings=settings)
            models.append(importing.record(known, imported, reporter, copy=copy or bool(copied)))
            if left_out:
                reporter.warn(f"{origin} comes without {'; '.join(left_out)}.")
        except (InputError, IntegrityError, NotAllowedError, UsageError) as error:
            reporter.warn(f"{origin} is left out. {error.message}")
            refusal = error if isinstance(error, NotAllowedError) else refusal
    dropped = list(_gone(store, folders, folder_of, stored))
    for key in dropped:
        Remover(store, key, reporter).remove(key)
        reporter.note(f"Dropped {key}, since {title} no longer has it.")
    if not stored and not dropped:
        raise InputError(
            f"Found no model of {title} that can be read in {' or '.join(map(str, folders))}.",
            f"Name its models folder: veizik import --from {program} FOLDER",
        )
    if stored and not models:
        raise refusal or InputError(
            f"No model of {title} could be imported.", "The warnings say why."
        )
    return models


def _gone(
    store: WeightsStore,
    folders: list[Path],
    folder_of: Callable[[str], str],
    origins: Container[str],
) -> Iterator[str]:
    """Yield the keys of the earlier imports from these folders that the program has deleted."""
    # A folder that is closed or not mounted says nothing of its models.
    readable = [
        each for each in folders if os.access(each, os.R_OK | os.X_OK) and any(each.iterdir())
    ]
    for model in store.readable_imports():
        first = model.variants[0]
        if not (isinstance(model.source, Local) and model.origin) or store.is_shared(model.key):
            continue
        inside = any(first.paths[0].is_relative_to(it / folder_of(model.origin)) for it in readable)
        if inside and not (model.origin in origins and first.present):
            yield model.key


class _Files:
    """Reads, tries and hashes weights, once for all the models that share them."""

    def __init__(self, store: WeightsStore, reporter: Reporter) -> None:
        self._site, self._reporter = store.site, reporter
        self.digests, self.read = store.digest_cache(reporter), cache(self._read)

    def _read(self, model: Path, projector: Path | None) -> list[Found]:
        found = [importing.read_gguf(model)]
        if found[0].variant.role != "model":
            raise InputError("It is only a vision projector.")
        try:
            found += [importing.read_projector(projector)] if projector else []
        except InputError as error:
            self._reporter.warn(f"{error.message} That projector is left out.")
        return importing.pinned(importing.loadable(self._site, found, self._reporter), self.digests)


def _ollama_folders() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).absolute()]
    return [Path.home() / ".ollama/models", _OLLAMA_SERVICE_FOLDER]


def _ollama_models(folder: Path) -> Iterator[_Stored]:
    """List the manifests, each of which is the file HOST/OWNER/NAME/TAG."""
    manifests = {}
    for root in ("manifests", "manifests-v2"):  # Where both have a model, the second is newer.
        for manifest in _files(folder, f"{root}/*/*/*/[!.]*"):
            host, owner, name, tag = manifest.parts[-4:]
            place = f"{owner}/{name}" if host in _OLLAMA_HOSTS else f"{host}/{owner}/{name}"
            manifests[f"{place.removeprefix('library/')}:{tag}"] = manifest
    # Models without an owner come first, so that they get their own names.
    for origin in sorted(manifests, key=lambda origin: (origin.count("/"), origin)):
        yield origin, partial(_read_ollama, folder, manifests[origin])


def _read_ollama(folder: Path, manifest: Path, files: _Files) -> _Read:
    content = _read_json(manifest, _OllamaManifest)
    # A list names one manifest for each of Ollama's engines, and only some are downloaded.
    listed = sorted(content.manifests, key=lambda each: each.runner != "llamacpp")
    stored = (each.path(folder) for each in listed if each.format == "gguf")
    if chosen := next(filter(os.path.isfile, stored), None):
        content = _read_json(chosen, _OllamaManifest)
    blobs = {each.media_type.removeprefix(_LAYER): each.path(folder) for each in content.layers}
    if "model" not in blobs:
        raise InputError("It has no GGUF file on this machine.")
    kinds = [each.media_type.removeprefix(_LAYER) for each in content.layers]
    if kinds.count("adapter") > 1:
        raise InputError("It has several adapters, and a model can have only one.")
    if (header := read_header(blobs["model"])).parts > 1:
        raise InputError(_ONLY_OLLAMA)
    try:
        found = files.read(blobs["model"], blobs.get("projector"))
    except UnloadableError as error:
        raise InputError(f"{error.message} {_ONLY_OLLAMA}") from error
    if "adapter" in blobs:
        found = found + importing.pinned([read_adapter(blobs["adapter"], [header])], files.digests)
    for each in found:
        if each.paths[0].name != f"sha256-{each.variant.sha256}":
            raise InputError(f"{each.paths[0]} does not have the digest in its manifest.")
    settings, left_out = read_modelfile(blobs, header)
    left_out += [f"its {kind[:60]} layer" for kind in blobs if kind not in _KNOWN_LAYERS]
    return found, settings, left_out


def _lmstudio_folders() -> list[Path]:
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(InputError):
        pointer = read_text(Path.home() / ".lmstudio-home-pointer", "pointer", _MAX_JSON_BYTES)
        homes.insert(0, Path(pointer.strip().strip('"')).absolute())
    folders = []
    for home in homes:
        with suppress(InputError):
            settings = _read_json(home / "settings.json", _LmStudioSettings)
            folders.append(Path(settings.downloads_folder))
        folders.append(home / "models")
    return [folder for folder in dict.fromkeys(folders) if folder.is_absolute()]


def _lmstudio_models(folder: Path) -> Iterator[_Stored]:
    """List the models in the folders OWNER/REPO, which are laid out as on the Hub."""
    repositories: dict[str, list[str]] = {}
    for file in _files(folder, "*/*/*.gguf") + _files(folder, "*/*/*/*.gguf"):
        owner, name, *below = file.relative_to(folder).parts
        if owner != "models":  # That would be LM Studio's home, one level above its models.
            repositories.setdefault(f"{owner}/{name}", []).append("/".join(below))
    for repo, names in repositories.items():
        for offer in layout.offers(names):
            projector = layout.projector_for(offer, names)
            paths = (
                folder / repo / offer.files[0],
                folder / repo / projector if projector else None,
            )
            yield f"{repo}:{offer.tag}", partial(_read_lmstudio, *paths)


def _read_lmstudio(model: Path, projector: Path | None, files: _Files) -> _Read:
    return files.read(model, projector), {}, []


def _files(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(path for path in folder.glob(pattern) if path.is_file())
    except OSError:  # It may belong to another account.
        return []


def _read_json(path: Path, kind: type[_Json]) -> _Json:
    return JsonReader(str(path), InputError).parse(read_text(path, "file", _MAX_JSON_BYTES), kind)


# Each program's title, its usual folders, their reader, and the subfolder of a model's weights.
_PROGRAMS = {
    "ollama": ("Ollama", _ollama_folders, _ollama_models, lambda name: "blobs"),
    "lmstudio": ("LM Studio", _lmstudio_folders, _lmstudio_models, lambda name: name.split(":")[0]),
}
