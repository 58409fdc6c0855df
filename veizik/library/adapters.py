"""Reads a LoRA adapter, checks it against its base, and imports the two as one model."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from veizik.guard.weights import WeightsCheck
from veizik.library import importing
from veizik.library.convert.checkpoint import open_checkpoint
from veizik.library.convert.metadata import header_of
from veizik.library.convert.peft import MERGE, OTHER_BASE, convert_adapter
from veizik.library.convert.shards import PEFT_CONFIG
from veizik.library.importing import Found
from veizik.model.gguf_header import (
    Header,
    Tensor,
    read_header,
    read_model_header,
    require_exact_tensors,
)
from veizik.model.lookup import KnownModels
from veizik.model.model import ADAPTER, CHECKPOINT, Local, Model, Variant, with_role
from veizik.model.scan import scan
from veizik.site.config import setting_fault
from veizik_base.errors import InputError, UsageError
from veizik_base.platform.accounts import make_folder
from veizik_base.platform.files import sync
from veizik_base.report import Reporter
from veizik_manifests.model_package import Base

_EMBEDDINGS = "token_embd.weight"


def import_adapter(
    known: KnownModels,
    name: str,
    path: Path,
    base_name: str,
    reporter: Reporter,
    *,
    copy: bool = False,
) -> Model:
    """Record an adapter over those weights of a base that are here, which it then shares.

    A GGUF file stays where it is. A PEFT folder is converted, and is not needed afterwards.
    """
    importing.require_imports_allowed(known)
    key, base = importing.check_name(known.catalogue, name), known.find(base_name)
    store, digests = known.store, known.store.digest_cache(reporter)
    require_base(key, base)
    check = WeightsCheck(known, digests, base, None, vision="no")
    check.choices()  # This says how to get the base, if it is not here.
    borrowed = [each for each in base.variants if each.present]
    for each in borrowed:
        check.hold(each).close()
    if not (headers := list(map(base_header, with_role("model", borrowed)))):
        raise InputError(
            f"Only converted files of {base.key} are here.", "Pull or import it again."
        )
    make_folder(store.folder)
    with tempfile.TemporaryDirectory(prefix=".adapter-", dir=store.folder) as scratch:
        (found,) = importing.pinned([find_adapter(path, headers, Path(scratch))], digests)
        adapter = found.variant
        if found.paths[0].is_relative_to(scratch):
            adapter = replace(adapter, path=store.converted_adapter(key, adapter.sha256))
            make_folder(store.records_folder(key))
            sync(found.paths[0])
            found.paths[0].replace(adapter.paths[0])
    variants = (*borrowed, adapter)
    model = replace(base, key=key, name=key, aliases=(), source=Local(), variants=variants)
    settings = settings_over(base.settings, headers[0], found.header)
    model = replace(model, replaces=None, settings=settings)
    return importing.record(known, model.over(described(base)), reporter, copy=copy)


def settings_over(
    settings: Mapping[str, Any], base: Header | None, adapter: Header | None
) -> dict[str, Any]:
    """Add the chat template that an adapter was trained with, unless the base's file has it."""
    own = adapter.chat_template if adapter else ""
    differs = not setting_fault("template", own) and not (base and base.chat_template == own)
    return {**settings, "template": own} if differs else dict(settings)


def require_base(key: str, base: Model) -> None:
    if base.adapter:
        raise UsageError(f"{base.key} has an adapter already.", "Name a model that has none.")
    if base.key == key:
        raise UsageError(f"{key} can't be its own base.", "Give the adapter a name of its own.")


def described(base: Model) -> Base:
    version = "" if base.imported else base.version
    return Base(base.key, version, base.private, {}, base.thinking, dict(base.sampling))


def base_header(variant: Variant) -> Header:
    assert variant.path
    if variant.type == CHECKPOINT:
        return header_of(open_checkpoint(variant.path))
    return read_model_header(variant.path)


def find_adapter(path: Path, bases: Sequence[Header], scratch: Path) -> Found:
    """Read the GGUF adapter at `path`, or convert the PEFT folder there to a file in `scratch`."""
    folder = path.parent if path.suffix in (".safetensors", ".json", ".bin") else path
    # A trainer's folder also holds the adapters of earlier steps, in folders of their own.
    files, folders = ([], [folder]) if (folder / PEFT_CONFIG).exists() else scan(path)
    folders = [each for each in folders if (each / PEFT_CONFIG).exists()]
    if path.is_dir():
        files = [file for file in files if "adapter.type" in read_header(file).metadata]
    if len(found := [*files, *folders]) > 1:
        listing = "".join(f"\n  {each}" for each in found[:20])
        raise UsageError(f"{path} holds more than one adapter:{listing}", "Name one of them.")
    if not found:
        raise InputError(
            f"{path} holds no GGUF adapter and no {PEFT_CONFIG}.",
            "For a whole model, leave out --base.",
        )
    if files:
        return read_adapter(files[0], bases)
    convert_adapter(folders[0], bases[0], output := scratch / "adapter.gguf")
    return read_adapter(output, bases, str(folders[0]))


def read_adapter(path: Path, bases: Iterable[Header], label: str = "") -> Found:
    """Read a GGUF adapter. Raise InputError unless the engine applies all of it to each base."""
    header, label = read_header(path), label or str(path)
    if header.metadata.get("adapter.type") != "lora" or not header.tensors:
        raise InputError(f"{path} is not a LoRA adapter.", "For a whole model, leave out --base.")
    require_exact_tensors(path, header)
    if "adapter.alora.invocation_tokens" in header.metadata:
        raise InputError(f"{path} is an activated LoRA, which is not supported.", MERGE)
    for base in bases:
        if header.architecture != base.architecture:
            raise InputError(
                f"{label} is for a {header.architecture} model, not a {base.architecture} one.",
                OTHER_BASE,
            )
        for name in header.tensors:
            _require_fit(label, header, name, base)
    return Found(Variant((), "lora", ADAPTER, path=path), (path,), header.architecture, {}, header)


def _require_fit(path: str, adapter: Header, name: str, base: Header) -> None:
    weight = name.rpartition(".lora_")[0]
    down, up = (adapter.tensors.get(f"{weight}.lora_{half}") for half in "ab")
    if not (down and up):  # The engine would skip a norm without a word.
        raise InputError(f"{path} has {name}, which is not half of a low-rank pair.", MERGE)
    if weight == _EMBEDDINGS and "output.weight" not in base.tensors:
        raise InputError(f"{path} changes embeddings that the base also uses for output.", MERGE)
    if weight not in base.tensors:
        raise InputError(
            f"{path} changes {weight}, which the base does not have.",
            f"{OTHER_BASE} If it is that, give the adapter's PEFT folder.",
        )
    columns, rows, experts = _dimensions(base.tensors[weight])
    rank = _dimensions(up)[0]
    needed = (columns, rank, experts), (rank, rows, experts)
    if weight == _EMBEDDINGS:
        needed = (rank, rows, experts), (rank, columns, experts)
    if (_dimensions(down), _dimensions(up)) != needed:
        raise InputError(f"{path} does not have the shape of the base's {weight}.", OTHER_BASE)


def _dimensions(tensor: Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 1, 1, 1)[:3]
