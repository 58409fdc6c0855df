"""Pulls a GGUF model from any repository on the Hugging Face Hub, and records it as an import.

The first pull pins the revision and the digests that the Hub lists. Later pulls only restore those.
"""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from veizik.library import importing, layout
from veizik.library.importing import Found
from veizik.library.library import Entry, find_entry
from veizik.library.originals import import_command
from veizik.library.store import Import, WeightsStore
from veizik.model.catalogue import find_model
from veizik.model.gguf_header import Header, header_from_start
from veizik.model.modes import DEFAULT_MODE, MODES, Mode, mode_for
from veizik_base.errors import InputError, UnavailableError, UsageError
from veizik_base.fields import Fields
from veizik_base.report import Reporter, format_size, plural
from veizik_installer import web
from veizik_installer.download import StatusError, read
from veizik_installer.weights import hub
from veizik_installer.weights.cache import snapshot_path
from veizik_installer.weights.digest_cache import Pin
from veizik_installer.weights.hub_client import HubClient
from veizik_manifests.catalogue import Catalogue, HubFile
from veizik_manifests.tree import is_plain_path

_LOG = logging.getLogger(__name__)
_MAX_LISTING_BYTES = _MAX_HEADER_BYTES = 64 << 20
_OTHER_MIRROR = "If HF_ENDPOINT names a mirror, try another, or the Hub itself."
_OTHER_FILE = "Choose another quantisation or repository."

# It is called before a download, with the model's name, its header and its projector's size.
Preview = Callable[[str, Header, int], None]


def pull(
    catalogue: Catalogue,
    store: WeightsStore,
    repo: str,
    quant: str,
    mode: Mode | None,
    save_as: str | None,
    reporter: Reporter,
    preview: Preview,
) -> Entry:
    """Fetch the quantisation `quant`, or else the one nearest to the mode's, with its projector."""
    importing.require_imports_allowed(catalogue)
    key = None if save_as is None else importing.check_name(catalogue, save_as)[0]
    quant = "" if quant.casefold() == "latest" else quant
    earlier = _pinned(store, repo, quant, key) if quant or not mode else None
    if earlier and not quant and not earlier.originals[0].present:
        earlier = None  # The user may have stopped that download because it was too large.
    if earlier is None:
        with closing(HubClient(reporter)) as client:
            listing, mode = _Listing(client, repo, catalogue), mode or MODES[DEFAULT_MODE]
            describe = cache(partial(_describe, client, listing, reporter=reporter))
            variant = listing.choose(quant, mode)
            earlier = _pinned(store, repo, variant.tag, key)
            if not quant:  # Only a header tells whether the mode means another type for this model.
                kind = earlier.kind if earlier else describe(variant)[0].kind
                variant = listing.choose(quant, mode_for(mode, kind))
                earlier = _pinned(store, repo, variant.tag, key)
            origin = f"{listing.repo}:{variant.tag}"
            if earlier is None:
                key = key or importing.free_name(catalogue, store, origin, pulled=True)
                found = describe(variant)
                _announce(origin, found, reporter, preview)
                pulled = importing.as_import(key, found, origin, listing.revision)
                _first_pull(catalogue, store, pulled, reporter)
                return find_entry(catalogue, store, key)
    _LOG.debug("%s was pinned at the revision %s.", earlier.origin, earlier.revision)
    _save(store, _fetch(store, earlier, reporter))
    return find_entry(catalogue, store, earlier.name)


class _Listing:
    """The files of a repository's newest revision."""

    def __init__(self, client: HubClient, repo: str, catalogue: Catalogue) -> None:
        try:
            data = read(client.listing(repo, "main"), _MAX_LISTING_BYTES)
        except StatusError as refusal:
            if refusal.status not in (401, 404):  # A stranger gets 401 for a name that is unknown.
                raise
            raise _no_repository(repo, catalogue, refusal) from refusal
        info = Fields.parse(data, f"The Hub's listing of {repo}", UnavailableError, _OTHER_MIRROR)
        # The cache has a folder for each spelling, and other programs use the Hub's own.
        spelt = info.text("id", "")
        self.repo = spelt if spelt.casefold() == repo.casefold() else repo
        self.revision = info.text("sha")
        if not re.fullmatch(r"[0-9a-f]{40}", self.revision):
            info.fail("it names no commit")
        listed = {file.text("rfilename"): file for file in info.children("siblings")}
        self._files = {name: file for name, file in listed.items() if is_plain_path(name)}
        self.names = list(self._files)

    def choose(self, quant: str, mode: Mode) -> layout.Variant:
        if offered := layout.variants(self.names):
            return layout.choose_variant(offered, quant, mode, self.repo)
        raise UsageError(
            f"{self.repo} holds no whole GGUF model.",
            "Name a GGUF repository of this model, or download its checkpoint and import that.",
        )

    def files(self, names: Sequence[str]) -> list[HubFile]:
        found = []
        for name in names:
            stored = self._files[name].child("lfs")
            if not stored.has("sha256"):
                raise UnavailableError(f"The Hub lists no digest for {name}.", _OTHER_MIRROR)
            size, sha256 = stored.integer("size"), stored.digest("sha256")
            found.append(HubFile(self.repo, self.revision, name, size, sha256))
        return found


def _no_repository(repo: str, catalogue: Catalogue, refusal: StatusError) -> UsageError:
    hint = "Check the name. For a private repository, set HF_TOKEN or run `hf auth login`."
    try:
        find_model(catalogue.models, repo)
    except UsageError as unknown:
        hint = f"{hint}\n{unknown.hint}" if unknown.hint.startswith("Did you mean") else hint
    return UsageError(f"The Hub shows no repository {repo} (HTTP {refusal.status}).", hint)


def _pinned(store: WeightsStore, repo: str, quant: str, key: str | None) -> Import | None:
    """Return the record of an earlier pull that this request means, if there is exactly one."""
    found = {}
    for each in store.readable_imports():
        own_repo, _, own_quant = each.origin.casefold().partition(":")
        same = own_repo == repo.casefold() and quant.casefold() in ("", own_quant)
        if each.revision and same and key in (None, each.name):
            found[own_quant] = each
    return next(iter(found.values())) if len(found) == 1 else None


def _describe(
    client: HubClient, listing: _Listing, variant: layout.Variant, reporter: Reporter
) -> list[Found]:
    """Read the headers of a model and its projector, so that a bad file costs no download."""

    def describe(names: Sequence[str], role: str) -> Found:
        files = listing.files(names)
        headers = {Path(f.name): web.retrying(partial(_read_header, client, f)) for f in files}
        for number, (name, header) in enumerate(headers.items()):
            if (header.metadata.get("split.no", 0), header.parts) != (number, len(files)):
                raise InputError(f"{name} is not the part that its name says.", _OTHER_FILE)
        found = importing.from_headers(headers)
        if found.original.role != role:
            raise InputError(f"{names[0]} is not a {role}.", _OTHER_FILE)
        found = found.with_pins([Pin(file.name, file.size, file.sha256) for file in files])
        return replace(found, original=found.original.with_first_file(snapshot_path(files[0])))

    found = [describe(variant.files, "model")]
    if projector := layout.projector_for(variant, listing.names):
        try:
            found.append(describe([projector], "projector"))
        except InputError as error:
            reporter.warn(f"{error.message} It is left out, so the model will take no images.")
    return found


def _announce(origin: str, found: Sequence[Found], reporter: Reporter, preview: Preview) -> None:
    sizes, count = [each.original.size for each in found], sum(len(each.files) for each in found)
    reporter.note(f"{origin} is {format_size(sum(sizes))} in {plural(count, 'file')}.")
    assert found[0].header is not None
    preview(origin, found[0].header, sum(sizes[1:]))


def _read_header(client: HubClient, file: HubFile) -> Header:
    """Download only as much of a file as its header takes."""
    start, tried = bytearray(), 0
    with client.file(file.repo, file.revision, file.name).open(0) as body:
        for chunk in body.chunks:
            start += chunk
            if len(start) >= min(2 * tried, file.size, _MAX_HEADER_BYTES):
                tried = len(start)
                if header := header_from_start(bytes(start), file.size, file.name):
                    return header
            if tried >= _MAX_HEADER_BYTES:
                raise InputError(f"The header of {file.name} is too long.", _OTHER_FILE)
    raise web.TransientError(f"The download of {file.name} was cut.", web.CHECK_NETWORK)


def _first_pull(
    catalogue: Catalogue, store: WeightsStore, pulled: Import, reporter: Reporter
) -> None:
    key = pulled.name
    replaced = next((each for each in store.readable_imports() if each.name == key), None)
    # An early record lets a stopped download be resumed or removed. It must hide no other weights.
    if key not in store.models() and all(key != model.key for model in catalogue.models):
        _save(store, pulled)
    pulled = _fetch(store, pulled, reporter)
    # The earlier headers came from bytes whose digest was not yet known to match.
    found = [importing.read_gguf(o.files[0][0]).with_pins(o.pins) for o in pulled.originals]
    _save(store, importing.as_import(key, found, pulled.origin, pulled.revision))
    if replaced and not replaced.revision:
        again = import_command(key, replaced.originals)
        reporter.note(f"{key} now means {pulled.origin}. To go back to yours: {again}")


def _fetch(store: WeightsStore, pulled: Import, reporter: Reporter) -> Import:
    """Download the files that are missing or damaged, and return the record with their paths."""
    repo, originals = pulled.origin.partition(":")[0], []
    for original in pulled.originals:
        files = [
            (HubFile(repo, pulled.revision, pin.name, pin.size, pin.sha256), path)
            for path, pin in original.files
        ]
        try:
            paths = hub.fetch(files, store.digest_cache(reporter), reporter)
        except UnavailableError as error:
            if not isinstance(error.__cause__, StatusError) or error.__cause__.status != 404:
                raise
            raise UnavailableError(
                f"The Hub no longer has {repo} at the pinned revision {pulled.revision}.",
                f"To trust its newest revision, run `veizik remove {pulled.name}` and pull again.",
            ) from error
        originals.append(original.with_first_file(paths[0]))
    return replace(pulled, originals=tuple(originals))


def _save(store: WeightsStore, pulled: Import) -> None:
    for original in pulled.originals:  # These records are what lets `remove` delete the files.
        store.save_pulled(pulled.name, original)
    store.save_import(pulled)
