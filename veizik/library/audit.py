"""Checks the SHA-256 of every weights file on this machine, for `veizik verify`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from veizik.library.convert.shards import read_shard
from veizik.model.model import Local, Model, Variant
from veizik.model.store import WeightsStore
from veizik_base.errors import InputError, IntegrityError
from veizik_base.hints import run
from veizik_base.report import Reporter
from veizik_installer.weights.digest_cache import DigestCache
from veizik_manifests.catalogue import File

_State = Literal["ok", "changed", "unreadable"]


@dataclass(frozen=True)
class Finding:
    model: str
    path: Path
    state: _State
    remedy: str = ""


def audit(models: Iterable[Model], store: WeightsStore, reporter: Reporter) -> list[Finding]:
    """Check every recorded file, and any file of `models` in the Hugging Face cache."""
    digests = store.digest_cache(reporter)
    findings: dict[tuple[Path, str], Finding] = {}
    cached = {model.key: store.usual_places(model) for model in models}
    for key in sorted({*cached, *store.recorded()}):
        try:
            weights = list(_weights_and_remedies(key, cached.get(key, ()), store))
        except IntegrityError as error:
            records = store.records_folder(key)
            findings[records, ""] = Finding(key, records, "changed", str(error))
            continue
        for variant, remedy in weights:
            for path, file in variant.placed:
                if (path, file.sha256) not in findings:
                    state = _state(digests, path, file)
                    found = Finding(key, path, state, "" if state == "ok" else remedy)
                    findings[path, file.sha256] = found
    return list(findings.values())


def _state(digests: DigestCache, path: Path, file: File) -> _State:
    try:
        if digests.pin(path).sha256 != file.sha256:
            return "changed"
        if path.suffix == ".safetensors":  # An import's record may pin a malformed file.
            read_shard(path)
    except InputError:
        return "unreadable"
    return "ok"


def _weights_and_remedies(
    key: str, cached: Iterable[Variant], store: WeightsStore
) -> Iterator[tuple[Variant, str]]:
    imported = store.imported(key)
    for variant in (*store.pulled(key), *cached):
        if variant.present:  # Clearing a cache is no fault.
            yield variant, run(store.command("pull", key), " in the mode that uses it.")
    for made in store.converted(key):
        yield made, "Delete that file. The next start makes it again."
    if imported and isinstance(imported.source, Local):
        for variant in imported.variants:
            yield variant, f"Restore it, or if you trust it as it is: {imported.import_command}"
