"""Chooses the packs, catalogues and weights of a bundle, and says where each comes from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from veizik.device.downloads import private_file
from veizik.library.sharing import release_of
from veizik.model.choice import downloads
from veizik.model.model import Model
from veizik.model.modes import Mode
from veizik.model.store import WeightsStore
from veizik.site import Site
from veizik_base.errors import UnavailableError, UsageError
from veizik_base.hints import ask_vendor
from veizik_base.platform.machine import platform_name
from veizik_installer import machine
from veizik_installer.download import LocalFile
from veizik_installer.index import Index, IndexEntry
from veizik_installer.install_script import newest_clients
from veizik_installer.model_records import AcceptedModel
from veizik_installer.parts import Slice
from veizik_installer.remote import Remote
from veizik_installer.sources import Source
from veizik_installer.store import STABLE, Installed, Store
from veizik_installer.weights.hub_client import HubClient
from veizik_manifests.catalogue import File


@dataclass(frozen=True, kw_only=True)
class Item:
    """One file of a bundle."""

    name: str  # its name in the folder
    pin: File
    remote: Callable[[], Remote]
    local: Path | None = None  # where this machine may have its bytes already
    whole: File | None = None  # the pin of `local`, if the item is only a part of that file
    start: int = 0

    def local_copy(self, is_sound: Callable[[Path, File], bool]) -> Remote | None:
        if self.local and is_sound(self.local, self.whole or self.pin):
            return Slice(LocalFile(self.local), self.start, self.pin.size)
        return None


def choose_engines(index: Index, version: str | None, backends: Sequence[str]) -> list[IndexEntry]:
    """Return, newest first, each pack that `install` might choose on a machine of this platform.

    The other machine's CPU and GPU are unknown, so that is the newest for each set of requirements.
    """
    offered = [
        entry
        for entry in index.offered
        if entry.pack.is_engine and entry.pack.platform == platform_name()
    ]
    offered.sort(key=lambda it: machine.version_key(it.pack.version))
    newest = {
        (entry.pack.backend, entry.requires): entry
        for entry in offered
        if version in (None, entry.pack.version)
        and entry.pack.backend in (backends or [entry.pack.backend])
    }
    if not offered:
        raise UnavailableError(
            f"The publisher offers no engine for {platform_name()}.",
            ask_vendor("Ask the publisher."),
        )
    lacking = sorted({*backends} - {backend for backend, _ in newest})
    if lacking or not newest:
        names = dict.fromkeys(f"{it.pack.version} ({it.pack.backend})" for it in reversed(offered))
        raise UsageError(
            f"The publisher offers no engine {' '.join(filter(None, (version, *lacking[:1])))}.",
            f"It offers: {', '.join(list(names)[:8])}.",
        )
    return [entry for entry in reversed(offered) if entry in newest.values()]


def choose_clients(index: Index) -> list[IndexEntry]:
    """Return this platform's newest client, and the stable one that the install script names."""
    newest = (newest_clients(it).get(platform_name()) for it in (index, index.in_channel(STABLE)))
    return list(dict.fromkeys(filter(None, newest)))


@dataclass(frozen=True, kw_only=True)
class Contents:
    site: Site
    installed: Installed
    source: Source
    hub: HubClient
    weights: WeightsStore

    def pack(self, entry: IndexEntry) -> Item:
        name = entry.pack.file_name
        return Item(
            name=name,
            pin=File(name, entry.size, entry.sha256),
            remote=partial(self.source.file, name, entry.tag),
            local=Store(self.site.data).publisher(self.installed.root_sha256).archive(entry.sha256),
        )

    def catalogue(self, model: AcceptedModel) -> Item:
        return Item(
            name=model.file_name,
            pin=File(model.file_name, model.size, model.sha256),
            remote=partial(self.source.file, model.file_name, model.tag),
        )

    def weights_of(
        self, model: Model, own: AcceptedModel | None, mode: Mode | None
    ) -> Iterator[Item]:
        """Yield what `pull` would fetch on a new machine. `own` is a publisher's own model."""
        if not (wanted := downloads(model := self.weights.locate(model), mode)):
            raise UnavailableError(
                f"The catalogue pins no weights for {model.key}.",
                "Carry your own weights across, and run `veizik import` there.",
            )
        for variant in wanted:
            release = release_of(model, variant, own) if own and not variant.snapshot else None
            for path, pin in variant.placed:
                remote: Callable[[], Remote]
                if release and not release.private:
                    yield from self._as_released(release, path, pin)
                    continue
                if release:
                    named = (release.key, release.version, pin.sha256)
                    remote = partial(private_file, self.site, self.installed, *named)
                else:
                    assert variant.snapshot
                    remote = partial(self.hub.file, *variant.snapshot, pin.name)
                name = pin.sha256 + Path(pin.name).suffix
                yield Item(name=name, pin=pin, remote=remote, local=path)

    def _as_released(self, model: AcceptedModel, path: Path, pin: File) -> Iterator[Item]:
        """Keep the release's names and parts, so that `update` finds them too."""
        blob, start = next(blob for blob in model.blobs if blob.sha256 == pin.sha256), 0
        for name, part in blob.released_as.items():
            yield Item(
                name=name,
                pin=File(pin.name, part.size, part.sha256),
                remote=partial(self.source.file, name, model.tag),
                local=path,
                whole=pin,
                start=start,
            )
            start += part.size
