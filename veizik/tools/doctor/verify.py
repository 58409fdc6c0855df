"""Checks the engine and all recorded weights by SHA-256, for `veizik verify`."""

from dataclasses import dataclass

from veizik.guard.engine import checked_catalogue
from veizik.library.audit import Finding, audit
from veizik.model.catalogue import Catalogue
from veizik.model.store import WeightsStore
from veizik.site import Site
from veizik_base.errors import InputError, IntegrityError
from veizik_base.hints import Hint, sentences
from veizik_base.report import Reporter
from veizik_installer.store import REPAIR, Installed, Store
from veizik_installer.verify import verify_pack


@dataclass(frozen=True)
class Verification:
    installed: Installed
    engine_files: int
    engine_error: IntegrityError | None
    weights: list[Finding]

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.weights if finding.state != "ok"]

    def raise_if_failed(self) -> None:
        """Raise IntegrityError if a file has changed, or InputError if one is only missing."""
        problems = [str(self.engine_error)] if self.engine_error else []
        problems += [Hint(f"{f.path} ({f.model}) is {f.state}.\n", f.remedy) for f in self.faults]
        if problems:
            changed = self.engine_error or any(fault.state == "changed" for fault in self.faults)
            raise (IntegrityError if changed else InputError)(sentences(*problems, separator="\n"))


def verify_all(site: Site, reporter: Reporter) -> Verification:
    """Check everything, going on past a damaged file so that all problems can be listed."""
    store = Store(site.data)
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
    return Verification(installed, files, damage, findings)
