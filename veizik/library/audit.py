"""Checks the SHA-256 of every weights file on this machine, for `veizik verify`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from veizik.library.convert.shards import read_shard
from veizik.library.library import cached_originals
from veizik.library.originals import PinnedWeights, import_command
from veizik.library.store import WeightsStore
from veizik_base.errors import InputError, IntegrityError
from veizik_base.report import Reporter
from veizik_installer.weights.digest_cache import DigestCache, Pin
from veizik_manifests.catalogue import Model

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
    cached = {model.key: cached_originals(model, store) for model in models}
    for key in sorted({*cached, *store.models()}):
        try:
            weights = list(_weights_and_remedies(key, cached.get(key, ()), store))
        except IntegrityError as error:
            records = store.records_folder(key)
            findings[records, ""] = Finding(key, records, "changed", str(error))
            continue
        for original, remedy in weights:
            for path, pin in original.files:
                if (path, pin.sha256) not in findings:
                    state = _state(digests, path, pin)
                    found = Finding(key, path, state, "" if state == "ok" else remedy)
                    findings[path, pin.sha256] = found
    return list(findings.values())


def _state(digests: DigestCache, path: Path, pin: Pin) -> _State:
    try:
        if digests.pin(path).sha256 != pin.sha256:
            return "changed"
        if path.suffix == ".safetensors":  # Release 0.1.0 let malformed ones be imported.
            read_shard(path)
    except InputError:
        return "unreadable"
    return "ok"


def _weights_and_remedies(
    key: str, cached: Iterable[PinnedWeights], store: WeightsStore
) -> Iterator[tuple[PinnedWeights, str]]:
    imported = store.imported(key)
    for original in (*store.pulled(key), *cached):
        if original.present:  # Clearing a cache is no fault.
            yield original, f"Run `veizik pull {key}` in the mode that uses it."
    for made in store.derived(key):
        yield made.file, "Delete that file. The next start makes it again."
    if imported and not imported.revision:
        again = import_command(key, imported.originals)
        for original in imported.originals:
            yield original, f"Restore it, or if you trust it as it is: {again}"
