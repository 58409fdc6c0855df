"""Checks the client, the engine and all recorded weights by SHA-256, for `veizik verify`."""

from dataclasses import dataclass

from veizik.guard.engine import checked_catalogue
from veizik.library.audit import Finding, audit
from veizik.model.catalogue import Catalogue
from veizik.model.store import WeightsStore
from veizik.site import Site
from veizik.site.installed_client import find_client
from veizik_base.errors import InputError, IntegrityError
from veizik_base.hints import Hint, sentences
from veizik_base.report import Reporter
from veizik_installer.store import REPAIR, Installed, Origin, Store
from veizik_installer.verify import verify_pack


@dataclass(frozen=True)
class ClientFiles:
    installed: Installed
    files: int
    error: IntegrityError | None


@dataclass(frozen=True)
class Verification:
    client: ClientFiles | None
    installed: Installed
    engine_files: int
    engine_error: IntegrityError | None
    weights: list[Finding]

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.weights if finding.state != "ok"]

    def raise_if_failed(self) -> None:
        """Raise IntegrityError if a file has changed, or InputError if one is only missing."""
        damage = [it for it in (self.client and self.client.error, self.engine_error) if it]
        problems = [str(error) for error in damage]
        problems += [Hint(f"{f.path} ({f.model}) is {f.state}.\n", f.remedy) for f in self.faults]
        if problems:
            changed = damage or any(fault.state == "changed" for fault in self.faults)
            raise (IntegrityError if changed else InputError)(sentences(*problems, separator="\n"))


def verify_client(site: Site, *, sha256: bool) -> ClientFiles | None:
    """Check every file of the installed client. Return None if none is installed."""
    if (found := find_client(site)) is None:
        return None
    store, record = found[0], found[1].read()
    if found[1].has_unrecorded_client(record):
        raise IntegrityError(f"No record vouches for the client in {found[1].client_link}.", REPAIR)
    if record is None or record.client.current is None:
        return None
    installed = store.describe(Origin("", record.root_sha256), record, record.client.current)
    try:
        return ClientFiles(installed, len(verify_pack(installed, sha256=sha256).files), None)
    except IntegrityError as error:
        return ClientFiles(installed, 0, error)


def verify_all(site: Site, reporter: Reporter) -> Verification:
    """Check everything, going on past a damaged file so that all problems can be listed."""
    store, client = Store(site.data), verify_client(site, sha256=True)
    if client and client.error and not store.installed():
        raise client.error
    installed = store.installed() or store.require()
    catalogue, damage, files = Catalogue((), allow_import=True), None, 0
    try:
        with store.reading(installed):
            files = len(verify_pack(installed, sha256=True).files)
            catalogue = checked_catalogue(store, installed)
    except IntegrityError as error:
        damage = error
    findings = [
        Finding(model.key, installed.catalogue(model), "changed", REPAIR)
        for model in installed.models_in_use
        if model.key in catalogue.damaged
    ]
    sound = (model for model in catalogue.models if model.key not in catalogue.damaged)
    findings += audit(sound, WeightsStore(site), reporter)
    return Verification(client, installed, files, damage, findings)
