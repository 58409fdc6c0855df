"""Finds the models that Ollama and LM Studio have stored, and imports them where they are."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from veizik.library import importing, layout
from veizik.library.importing import Found
from veizik.model.gguf_header import read_header
from veizik.model.lookup import KnownModels
from veizik.model.model import Local, Model
from veizik_base.errors import InputError, IntegrityError, NotAllowedError, UsageError
from veizik_base.files import read_text
from veizik_base.report import Reporter
from veizik_base.schema import DIGEST, JsonReader, Schema, matching
from veizik_installer.weights.digest_cache import DigestCache

Program = Literal["ollama", "lmstudio"]
_Reader = Callable[[DigestCache], list[Found]]  # reads and hashes one model's files
_Stored = tuple[str, _Reader]  # with that model's name in its program

_MAX_JSON_BYTES = 1 << 20
_LAYER = "application/vnd.ollama.image."
# Ollama's installer makes an account for its service, which keeps its models here.
_OLLAMA_SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")
_OLLAMA_HOSTS = ("registry.ollama.ai", "ollama.com")
# llama.cpp has other names for these architectures, and refuses a model that has these tensors.
_OLLAMA_ARCHITECTURES = ("gptoss", "glm4moelite", "olmo3")
_OLLAMA_TENSORS = ("v.", "mm.", "a.", "mtp.")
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
    known: KnownModels, program: Program, folder: Path | None, reporter: Reporter
) -> list[Model]:
    """Import every model that can run, and warn of each other one."""
    importing.require_imports_allowed(known)
    title, usual_folders, models_in = _PROGRAMS[program]
    folders = [folder, folder / "models"] if folder else usual_folders()
    stored: dict[str, _Reader] = {}
    for origin, read in chain.from_iterable(map(models_in, folders)):
        stored.setdefault(origin, read)  # Where two folders have a model, the first one counts.
    if not stored:
        raise InputError(
            f"Found no model of {title} that can be read in {' or '.join(map(str, folders))}.",
            f"Name its models folder: veizik import --from {program} FOLDER",
        )
    digests, models = known.store.digest_cache(reporter), []
    refusal = None
    for origin, read in stored.items():
        try:
            key = importing.free_name(known, Local(origin))
            imported = importing.as_model(key, read(digests), Local(origin))
            models.append(importing.record(known, imported))
        except (InputError, IntegrityError, NotAllowedError, UsageError) as error:
            reporter.warn(f"{origin} is left out. {error.message}")
            refusal = error if isinstance(error, NotAllowedError) else refusal
    if refusal and not models:
        raise refusal
    if not models:
        raise InputError(f"No model of {title} could be imported.", "The warnings say why.")
    return models


def _read(model: Path, projector: Path | None, digests: DigestCache) -> list[Found]:
    found = [importing.read_gguf(model)]
    if found[0].variant.role != "model":
        raise InputError("It is only a vision projector.")
    found += [importing.read_projector(projector)] if projector else []
    return importing.pinned(found, digests)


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


def _read_ollama(folder: Path, manifest: Path, digests: DigestCache) -> list[Found]:
    content = _read_json(manifest, _OllamaManifest)
    # A list names one manifest for each of Ollama's engines, and only some are downloaded.
    listed = sorted(content.manifests, key=lambda each: each.runner != "llamacpp")
    stored = (each.path(folder) for each in listed if each.format == "gguf")
    if chosen := next(filter(os.path.isfile, stored), None):
        content = _read_json(chosen, _OllamaManifest)
    blobs = {each.media_type.removeprefix(_LAYER): each.path(folder) for each in content.layers}
    if "model" not in blobs:
        raise InputError("It has no GGUF file on this machine.")
    if "adapter" in blobs:
        raise InputError("It needs an adapter, which veizik does not load.")
    header = read_header(blobs["model"])
    if (
        header.parts > 1
        or header.architecture in _OLLAMA_ARCHITECTURES
        or any(name.startswith(_OLLAMA_TENSORS) for name in header.tensors)
    ):
        raise InputError(
            "Its file is in a form that only Ollama loads. `veizik pull OWNER/REPO` fetches a "
            "standard GGUF file from Hugging Face."
        )
    found = _read(blobs["model"], blobs.get("projector"), digests)
    for each in found:
        if each.paths[0].name != f"sha256-{each.variant.sha256}":
            raise InputError(f"{each.paths[0]} does not have the digest in its manifest.")
    return found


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
            yield f"{repo}:{offer.tag}", partial(_read, *paths)


def _files(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(path for path in folder.glob(pattern) if path.is_file())
    except OSError:  # It may belong to another account.
        return []


def _read_json(path: Path, kind: type[_Json]) -> _Json:
    return JsonReader(str(path), InputError).parse(read_text(path, "file", _MAX_JSON_BYTES), kind)


_PROGRAMS = {
    "ollama": ("Ollama", _ollama_folders, _ollama_models),
    "lmstudio": ("LM Studio", _lmstudio_folders, _lmstudio_models),
}
