"""Takes the SHA-256 of every weights file on this machine again, for `veizik verify`."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from veizik.weights.library import cached_originals
from veizik.weights.originals import Original
from veizik.weights.store import WeightsStore
from veizik_manifests.catalogue import Model
from veizik_manifests.errors import InputError
from veizik_manifests.report import Reporter


@dataclass(frozen=True)
class Finding:
    model: str
    path: Path
    state: Literal["ok", "changed", "unreadable"]
    remedy: str = ""


def audit(models: Iterable[Model], store: WeightsStore, reporter: Reporter) -> list[Finding]:
    """`models` adds what other programs put in the Hugging Face cache to this user's records."""
    ledger = store.ledger(reporter)
    findings: dict[tuple[Path, str], Finding] = {}
    for key, original, remedy in _everything(models, store):
        for path, pin in original.files:
            if (path, pin.sha256) in findings:
                continue
            try:
                same = ledger.pin(path).sha256 == pin.sha256
                found = Finding(key, path, "ok") if same else Finding(key, path, "changed", remedy)
            except InputError:
                found = Finding(key, path, "unreadable", remedy)
            findings[path, pin.sha256] = found
    return list(findings.values())


def _everything(
    models: Iterable[Model], store: WeightsStore
) -> Iterator[tuple[str, Original, str]]:
    cached = {model.key: cached_originals(model) for model in models}
    for key in sorted({*cached, *store.models()}):
        for original in (*store.pulled(key), *cached.get(key, ())):
            if original.present:  # Clearing a cache is no fault.
                yield key, original, f"Run `veizik pull {key}` in the mode that uses it."
        for made in store.derived(key):
            yield key, made.file, "Delete that file. The next start makes it again."
        imported = store.imported(key)
        for original in imported.originals if imported else ():
            again = f"veizik import {key} {shlex.quote(str(original.path))}"
            yield key, original, f"Restore it, or if you trust it as it is: {again}"
