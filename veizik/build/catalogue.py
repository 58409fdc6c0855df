"""A pack's catalogue: its source, with digests checked against the Hub's or filled in from them.

Nothing is guessed. A file stays only if the source or the Hub gives its digest and they don't
disagree, and a checkpoint stays whole or not at all.
"""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from veizik.build.hub import SMALL, Hub, Listed, NoAnswer
from veizik.models import BUNDLED_CATALOGUE, names_of
from veizik_manifests.catalogue import Catalogue
from veizik_manifests.errors import InputError
from veizik_manifests.fields import Fields
from veizik_manifests.files import read_text
from veizik_manifests.report import Reporter
from veizik_manifests.tree import is_plain_path

_LIMIT = 4 << 20
_AT_ONCE = 24
_COMMIT = re.compile(r"[0-9a-f]{40}")
_WEIGHTS = (".gguf", ".safetensors")
# What a conversion reads. A checkpoint that names no files gets those of these that it has.
_NEEDED = ("config.json", "tokenizer.json", "tokenizer_config.json", "model*.safetensors")
_OPTIONAL = (
    *("generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "model.safetensors.index.json"),
)

Entry = dict[str, Any]
Origin = tuple[str, str]  # repository and revision
Listing = Mapping[str, Listed] | NoAnswer


@dataclass(frozen=True)
class _Omission:
    what: str
    why: str


def filled_catalogue(path: Path | None, reporter: Reporter) -> bytes:
    source = _read_source(path or BUNDLED_CATALOGUE)
    models = source.get("models") or []
    with reporter.task("Checking the catalogue against the Hugging Face Hub"):
        omissions = _fill(models, Hub())
    by_reason = defaultdict(list)
    for omission in omissions:
        by_reason[omission.why].append(omission.what)
    for why, names in by_reason.items():
        reporter.warn(f"Left out of the catalogue, because {why}: {', '.join(names)}.")
    return f"{json.dumps(source, separators=(',', ':'))}\n".encode()


def _read_source(path: Path) -> Entry:
    hint = f"Correct it. {BUNDLED_CATALOGUE} is a whole example."
    text = read_text(path, "catalogue", _LIMIT)
    source = Fields.parse(text, f"The catalogue {path}", InputError, hint)
    owners: dict[str, str] = {}
    for model in Catalogue.read(source).models:
        for name in names_of(model):
            if owners.setdefault(name, model.key) != model.key:
                source.fail(f"{owners[name]} and {model.key} are both called {name!r}")
    for fields in source.children("models"):
        files, checkpoint = fields.children("files"), fields.child("checkpoint")
        origins = [*files, checkpoint] if checkpoint.raw else files
        names = [file.text("name") for file in (*files, *checkpoint.children("files"))]
        for name in (*names, *(origin.text("repo") for origin in origins)):
            if not is_plain_path(name):
                source.fail(f"{name[:200]!r} is not a plain name")
        for origin in origins:
            if not _COMMIT.fullmatch(origin.text("revision")):
                source.fail(f"the revision of {origin.text('repo')} is not a 40-digit commit id")
        # Catalogue.read passes over what has no digest yet.
        for file in files:
            file.text("type"), file.text("role", "model"), file.flag("mtp", False)
        for file in (*files, *checkpoint.children("files")):
            if file.has("sha256"):
                file.digest("sha256"), file.integer("size")
    return source.raw


def _fill(models: list[Entry], hub: Hub) -> list[_Omission]:
    def listing(origin: Origin) -> Listing:
        try:
            return hub.listing(*origin)
        except NoAnswer as silence:
            return silence

    def settle(job: tuple[Entry, Origin]) -> str | None:
        return _settle(*job, listings[job[1]], hub)

    checkpoints = [model["checkpoint"] for model in models if model.get("checkpoint")]
    jobs = [(file, _origin(file)) for model in models for file in model.get("files") or ()]
    origins = {*(origin for _, origin in jobs), *map(_origin, checkpoints)}
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        listings = dict(zip(origins, pool.map(listing, origins), strict=True))
        for checkpoint in checkpoints:
            origin = _origin(checkpoint)
            checkpoint["files"] = checkpoint.get("files") or _checkpoint_files(listings[origin])
            jobs += [(file, origin) for file in checkpoint["files"]]
        faults = {id(job[0]): why for job, why in zip(jobs, pool.map(settle, jobs), strict=True)}

    omissions = []
    for model in models:
        files = model.get("files") or []
        model["files"] = [file for file in files if not faults[id(file)]]
        for file in files:
            if why := faults[id(file)]:
                omissions.append(_Omission(f"{file['repo']}/{file['name']}", why))
        if checkpoint := model.get("checkpoint"):
            for file in checkpoint["files"]:
                if why := faults[id(file)]:
                    omissions.append(_Omission(f"the checkpoint {checkpoint['repo']}", why))
                    checkpoint["files"] = []
                    break
    return omissions


def _origin(entry: Entry) -> Origin:
    return entry["repo"], entry["revision"]


def _checkpoint_files(listing: Listing) -> list[Entry]:
    """A needed file that is not listed is named all the same, and so counts as missing."""
    listed = [] if isinstance(listing, NoAnswer) else list(filter(is_plain_path, listing))
    names = [name for name in listed if name in _OPTIONAL]
    for pattern in _NEEDED:
        names += [name for name in listed if fnmatchcase(name, pattern) and "/" not in name] or [
            pattern
        ]
    return [{"name": name} for name in sorted(names)]


def _settle(file: Entry, origin: Origin, listing: Listing, hub: Hub) -> str | None:
    """Give `file` its size and digest, or return why it must be left out."""
    name, pinned = file["name"], file.get("sha256")
    if isinstance(listing, NoAnswer):
        return None if pinned else f"no digest is pinned and the Hub {listing}"
    if name not in listing:
        return f"the Hub has no {name} at the pinned revision"
    listed = listing[name]
    size, sha256 = listed.size, listed.sha256
    silence = "publishes none"
    if not sha256 and not name.endswith(_WEIGHTS) and (size or 0) <= SMALL:
        try:
            size, sha256 = hub.digest(*origin, name, listed)
        except NoAnswer as cause:
            silence = str(cause)
    for key, published in (("sha256", sha256), ("size", size)):
        if published is not None and file.get(key) not in (None, published):
            return f"the Hub gives {name} the {key} {published}, not the pinned {file[key]}"
    if not pinned:
        if size is None or not re.fullmatch(r"[0-9a-f]{64}", str(sha256)):
            return f"no digest is pinned and the Hub {silence}"
        file.update(size=size, sha256=sha256)
    return None
