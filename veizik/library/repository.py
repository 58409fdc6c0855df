"""Pulls a model from any repository on the Hugging Face Hub, and records it as an import.

The first pull pins the revision and the digests that the Hub lists. Later pulls only restore those.
"""

import logging
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated

from huggingface_hub import get_hf_file_metadata, hf_hub_url
from msgspec import structs

from veizik.library import importing, layout
from veizik.library.hub_checkpoint import TAG, checkpoint_offer, describe_checkpoint
from veizik.library.importing import Found
from veizik.model.catalogue import Catalogue, find_model
from veizik.model.gguf_header import Header, header_from_start
from veizik.model.lookup import KnownModels, other_names
from veizik.model.model import CHECKPOINT, Local, Model, Repository
from veizik.model.modes import DEFAULT_MODE, MODES, Mode, mode_for
from veizik.site import Site
from veizik_base import disk, pace
from veizik_base.errors import InputError, UnavailableError, UsageError
from veizik_base.hints import Hint
from veizik_base.report import Reporter, format_size, plural
from veizik_base.schema import DIGEST, Digest, JsonReader, Natural, Schema, matching
from veizik_installer import web
from veizik_installer.download import LocalFile, StatusError, read
from veizik_installer.remote import Remote
from veizik_installer.weights import hub
from veizik_installer.weights.cache import Snapshot, hub_cache
from veizik_installer.weights.digest_cache import DigestCache
from veizik_installer.weights.hub_client import HubClient, OfflineError
from veizik_manifests.catalogue import File
from veizik_manifests.tree import is_plain_path

_LOG = logging.getLogger(__name__)
_MAX_LISTING_BYTES = _MAX_HEADER_BYTES = 64 << 20
_OTHER_MIRROR = "If HF_ENDPOINT names a mirror, try another, or the Hub itself."
_OTHER_FILE = "Choose another quantisation or repository."

# It is called before a download, with the model's name, its header and its projector's size.
Preview = Callable[[str, Header, int], None]


class _Lfs(Schema, frozen=True):
    size: Natural = 0
    sha256: Digest | None = None


class _Sibling(Schema, frozen=True):
    rfilename: str
    lfs: _Lfs = _Lfs()


class _RepositoryInfo(Schema, frozen=True):
    sha: Annotated[str, matching("[0-9a-f]{40}", "a commit")]
    id: str = ""
    siblings: tuple[_Sibling, ...] = ()


class RepositoryPull:
    def __init__(self, known: KnownModels, digests: DigestCache, reporter: Reporter) -> None:
        self._known, self._store = known, known.store
        self._digests, self._reporter = digests, reporter

    def pull(
        self, repo: str, quant: str, mode: Mode | None, save_as: str | None, preview: Preview
    ) -> str:
        """Fetch the quantisation `quant`, or else the nearest to the mode's. Return the key."""
        known, reporter = self._known, self._reporter
        importing.require_imports_allowed(known)
        key = None if save_as is None else importing.check_name(known.catalogue, save_as)
        quant = "" if quant.casefold() == "latest" else quant
        earlier = self._pinned(repo, quant, key) if quant or not mode else None
        if earlier and not quant and not earlier.variants[0].present:
            earlier = None  # The user may have stopped that download because it was too large.
        if earlier is None:
            with closing(HubClient(reporter)) as client:
                listing, mode = self._listing(client, repo), mode or MODES[DEFAULT_MODE]
                describe = cache(partial(_describe, self._store.site, listing, reporter=reporter))
                offer = listing.choose(quant, mode)
                earlier = self._pinned(repo, offer.tag, key)
                if not quant:  # Only a header tells whether the mode means another type here.
                    kind = earlier.kind if earlier else describe(offer)[0].kind
                    offer = listing.choose(quant, mode_for(mode, kind))
                    earlier = self._pinned(repo, offer.tag, key)
                if earlier is None:
                    spelt, revision = listing.snapshot
                    source = Repository(f"{spelt}:{offer.tag}", revision=revision)
                    key = key or importing.free_name(known, source)
                    _announce(source.origin, describe(offer), reporter, preview)
                    self._first_pull(importing.as_model(key, describe(offer), source), source)
                    return key
        _LOG.debug("%s was pinned as %s.", earlier.key, earlier.source)
        self._save(self._fetch(earlier))
        return earlier.key

    def _listing(self, client: HubClient, repo: str) -> "_Listing":
        """Ask the Hub. If that can't be done, use its cache, as huggingface_hub does."""
        try:
            return _HubListing(client, repo, self._known.catalogue)
        except (OfflineError, web.TransientError) as error:
            if not (snapshot := _cached_main(repo)):
                raise
            if not isinstance(error, OfflineError):
                self._reporter.warn(f"{error.message} Looking in the Hugging Face cache instead.")
            return _CachedListing(snapshot, self._digests, error)

    def _pinned(self, repo: str, quant: str, key: str | None) -> Model | None:
        """Return the record of an earlier pull that this request means, if there is exactly one."""
        found = {}
        for each in self._store.readable_imports():
            own_repo, _, own_quant = each.origin.casefold().partition(":")
            named = not quant or f"{repo}:{quant}".casefold() in other_names(each)
            same = own_repo == repo.casefold() and named
            if isinstance(each.source, Repository) and same and key in (None, each.key):
                found[own_quant] = each
        return next(iter(found.values())) if len(found) == 1 else None

    def _first_pull(self, pulled: Model, source: Repository) -> None:
        key = pulled.key
        replaced = next((each for each in self._store.readable_imports() if each.key == key), None)
        # An early record lets a stopped download be resumed or removed. It must hide no weights.
        if key not in self._store.recorded() and not self._known.catalogue.named(key):
            self._save(pulled)
        # The earlier headers came from bytes whose digest was not yet known to match.
        variants = self._fetch(pulled).variants
        reader = (
            importing.read_checkpoint if variants[0].type == CHECKPOINT else importing.read_gguf
        )
        found = [reader(each.path).with_files(each.files) for each in variants if each.path]
        self._save(importing.as_model(key, found, source))
        if replaced and isinstance(replaced.source, Local):
            self._reporter.note(
                f"{key} now means {pulled.origin}. To go back to yours: {replaced.import_command}"
            )

    def _fetch(self, pulled: Model) -> Model:
        """Download the files that are missing or damaged, and return the model with their paths."""
        variants = []
        for variant in pulled.variants:
            snapshot = variant.snapshot
            assert snapshot
            try:
                paths = hub.fetch(snapshot, variant.placed, self._digests, self._reporter)
            except UnavailableError as error:
                if not isinstance(error.__cause__, StatusError) or error.__cause__.status != 404:
                    raise
                remove = self._store.command("remove", pulled.key)
                raise UnavailableError(
                    f"The Hub no longer has {snapshot.repo} at the pinned revision "
                    f"{snapshot.revision}.",
                    Hint("To trust its newest revision, run ", remove, " and pull again."),
                ) from error
            variants.append(variant.with_first_file(paths[0]))
        return structs.replace(pulled, variants=tuple(variants))

    def _save(self, pulled: Model) -> None:
        for variant in pulled.variants:  # These records are what lets `remove` delete the files.
            self._store.save_pulled(pulled.key, variant)
        self._store.save_import(pulled)


class _HubListing:
    """The files of a repository's newest revision."""

    def __init__(self, client: HubClient, repo: str, catalogue: Catalogue) -> None:
        try:
            data = read(client.listing(repo, "main"), _MAX_LISTING_BYTES)
        except StatusError as refusal:
            if refusal.status not in (401, 404):  # A stranger gets 401 for a name that is unknown.
                raise
            raise _no_repository(repo, catalogue, refusal) from refusal
        reader = JsonReader(f"The Hub's listing of {repo}", UnavailableError, _OTHER_MIRROR)
        info = reader.parse(data, _RepositoryInfo)
        # The cache has a folder for each spelling, and other programs use the Hub's own.
        spelt = info.id if info.id.casefold() == repo.casefold() else repo
        self.snapshot = Snapshot(spelt, info.sha)
        self._files = {it.rfilename: it.lfs for it in info.siblings if is_plain_path(it.rfilename)}
        self.names, self._client = list(self._files), client

    def choose(self, quant: str, mode: Mode) -> layout.Offer:
        if offered := layout.offers(self.names):
            return layout.choose_offer(offered, quant, mode, self.snapshot.repo)
        repo, checkpoint = self.snapshot.repo, checkpoint_offer(self.names)
        if checkpoint and quant.casefold() in ("", TAG):
            return checkpoint
        raise UsageError(
            f"{repo} holds no whole GGUF model{' and no safetensors file' * (not checkpoint)}.",
            f"Leave out :{quant[:100]} to convert its checkpoint. --mode then chooses the type."
            if checkpoint
            else "Name a GGUF repository of this model.",
        )

    def file(self, name: str) -> File:
        stored = self._files[name]
        if stored.sha256:
            return File(name, stored.size, stored.sha256)
        repo, revision = self.snapshot
        with suppress(Exception):  # Some mirrors list only names, and give the digest as an ETag.
            found = get_hf_file_metadata(hf_hub_url(repo, name, revision=revision))
            if found.size and found.etag and DIGEST.fullmatch(found.etag):
                return File(name, found.size, found.etag)
        raise UnavailableError(f"The Hub lists no digest for {name}.", _OTHER_MIRROR)

    def remote(self, name: str) -> Remote:
        return self._client.file(*self.snapshot, name)


class _CachedListing:
    """The files of the revision that the Hugging Face cache has as the newest."""

    def __init__(self, snapshot: Snapshot, digests: DigestCache, why: UnavailableError) -> None:
        self.snapshot, self._digests, self._why = snapshot, digests, why
        top = snapshot.path(File(".", 0, ""))
        self._paths = {it.relative_to(top).as_posix(): it for it in top.rglob("*") if it.is_file()}
        self.names = list(filter(is_plain_path, self._paths))

    def choose(self, quant: str, mode: Mode) -> layout.Offer:
        offered = layout.offers(self.names)
        with suppress(UsageError):  # The Hub may well have it, so the name is not at fault.
            if offered:
                return layout.choose_offer(offered, quant, mode, self.snapshot.repo)
        if not offered and quant.casefold() in ("", TAG) and (it := checkpoint_offer(self.names)):
            return it
        cached = ", ".join(sorted(each.tag for each in offered)) or "no whole GGUF model"
        raise UnavailableError(
            f"{self._why.message} The Hugging Face cache has {cached} from that repository.",
            self._why.hint,
        )

    def file(self, name: str) -> File:
        path = self._paths[name]
        # A link leads to a file that is named after the Hub's digest, so damage is still found.
        if path.is_symlink() and re.fullmatch("[0-9a-f]{64}", blob := path.readlink().name):
            return File(name, path.stat().st_size, blob)
        return structs.replace(self._digests.pin(path), name=name)

    def remote(self, name: str) -> Remote:
        return LocalFile(self._paths[name])


_Listing = _HubListing | _CachedListing


def _cached_main(repo: str) -> Snapshot | None:
    """Return the revision that the cache knows as `main`, with the repository's spelling there."""
    for ref in sorted(hub_cache().glob("models--*/refs/main")):
        spelt = ref.parents[1].name.removeprefix("models--").replace("--", "/")
        with suppress(OSError):
            if spelt.casefold() == repo.casefold() and (
                commit := re.fullmatch(rb"[0-9a-f]{40}", ref.read_bytes().strip())
            ):
                return Snapshot(spelt, commit[0].decode())
    return None


def _no_repository(repo: str, catalogue: Catalogue, refusal: StatusError) -> UsageError:
    hint = "Check the name. For a private repository, set HF_TOKEN or run `hf auth login`."
    try:
        find_model(catalogue.models, repo)
    except UsageError as unknown:
        hint = f"{hint}\n{unknown.hint}" if unknown.hint.startswith("Did you mean") else hint
    return UsageError(f"The Hub shows no repository {repo} (HTTP {refusal.status}).", hint)


def _describe(
    site: Site, listing: _Listing, offer: layout.Offer, reporter: Reporter
) -> list[Found]:
    """Read and try the headers of a model and its projector, so a bad file costs no download."""

    def describe(names: Sequence[str], role: str, scratch: str) -> Found:
        files, snapshot = list(map(listing.file, names)), listing.snapshot
        stubs = tuple(Path(scratch, Path(name).name) for name in names)
        headers = {
            Path(file.name): _read_header(listing.remote(file.name), file, stub, reporter)
            for file, stub in zip(files, stubs, strict=True)
        }
        for number, (name, header) in enumerate(headers.items()):
            if (header.metadata.get("split.no", 0), header.parts) != (number, len(files)):
                raise InputError(f"{name} is not the part that its name says.", _OTHER_FILE)
        found = importing.from_headers(headers)
        if found.variant.role != role:
            raise InputError(f"{names[0]} is not a {role}.", _OTHER_FILE)
        variant = structs.replace(found.variant, files=tuple(files), snapshot=snapshot)
        return replace(found, paths=stubs, variant=variant.with_first_file(snapshot.path(files[0])))

    if offer == checkpoint_offer(listing.names):
        return [describe_checkpoint(offer, listing.snapshot, listing.file, listing.remote)]
    with tempfile.TemporaryDirectory(prefix="veizik-") as scratch:
        found = [describe(offer.files, "model", scratch)]
        if projector := layout.projector_for(offer, listing.names):
            try:
                found.append(describe([projector], "projector", scratch))
            except InputError as error:
                reporter.warn(f"{error.message} It is left out, so the model will take no images.")
        return importing.loadable(site, found, reporter)


def _announce(origin: str, found: Sequence[Found], reporter: Reporter, preview: Preview) -> None:
    sizes, count = [each.variant.size for each in found], sum(len(each.paths) for each in found)
    reporter.note(f"{origin} is {format_size(sum(sizes))} in {plural(count, 'file')}.")
    assert found[0].header is not None
    preview(origin, found[0].header, sum(sizes[1:]))


def _read_header(remote: Remote, file: File, stub: Path, reporter: Reporter) -> Header:
    """Download only a file's header, and write it to `stub` with a hole for the tensors."""
    start = bytearray()

    def attempt() -> Header:
        start.clear()
        tried = 0
        with remote.open(0) as body:
            for chunk in body.chunks:
                start.extend(chunk)
                if len(start) >= min(2 * tried, file.size, _MAX_HEADER_BYTES):
                    tried = len(start)
                    if header := header_from_start(bytes(start), file.size, file.name):
                        disk.write_sparse(stub, start, file.size)
                        return header
                if tried >= _MAX_HEADER_BYTES:
                    raise InputError(f"The header of {file.name} is too long.", _OTHER_FILE)
        raise web.TransientError(f"The download of {file.name} was cut.", web.CHECK_NETWORK)

    return web.retrying(attempt, progress=lambda: len(start) // pace.MIN_BYTES, reporter=reporter)
