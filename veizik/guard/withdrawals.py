"""Decides whether an engine or a model that is about to run, or is running, has been withdrawn."""

from contextlib import suppress
from pathlib import Path

from veizik.site import Site
from veizik_base.errors import VeizikError
from veizik_base.hints import InstallCommand, run
from veizik_base.records import RecordFormat
from veizik_base.schema import Schema
from veizik_installer.slots import Withdrawals
from veizik_installer.store import Installed, PublisherRecord, Store

LATEST_FORMAT = 2  # of latest.json, in which an update check leaves what it found


class _Unrecorded(Schema, frozen=True):
    """Withdrawals as latest.json holds them. Format 1 has the engine's apart from the models'."""

    versions: tuple[str, ...] = ()
    delisted: tuple[str, ...] | str = ()
    engines: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    delisted_models: tuple[str, ...] = ()

    @property
    def withdrawals(self) -> Withdrawals:
        delisted = self.delisted.split() if isinstance(self.delisted, str) else self.delisted
        versions = (*self.versions, *self.engines, *self.models)
        return Withdrawals(versions, (*delisted, *self.delisted_models))


class _Latest(Schema, frozen=True):
    unrecorded: _Unrecorded = _Unrecorded()


_LATEST = RecordFormat(_Latest, LATEST_FORMAT)


def update_check_folder(site: Site, root_sha256: str) -> Path:
    return site.licence_state / "news" / root_sha256


def require_not_withdrawn(site: Site, running: Installed, *models: tuple[str, str]) -> None:
    """Raise UnavailableError if the engine, or a model given by key and version, is withdrawn.

    It reads the publisher's record anew, since `running` may have been replaced, and then what an
    update check could not write to that record.
    """
    record: PublisherRecord = running
    latest = None
    with suppress(VeizikError):
        record = Store(site.data).publisher(running.root_sha256).read() or running
    with suppress(VeizikError):
        latest = _LATEST.read(update_check_folder(site, running.root_sha256) / "latest.json")
    for each in (running.accepted.id, *(running.model_id(*model) for model in models)):
        record.withdrawals.refuse(each, run(InstallCommand("update"), ", then start it again."))
        if latest:
            latest.unrecorded.withdrawals.refuse(each, _ask_owner(site))


def _ask_owner(site: Site) -> str:
    if site.ephemeral:
        return "Build the image again with a newer one."
    rest = f" as an account that may write to {site.data}, then start it again."
    return run(InstallCommand("update"), rest)
