"""Checks the engine and all recorded weights by SHA-256, for `veizik verify`."""

from dataclasses import dataclass

from veizik.guard.engine import checked_catalogue
from veizik.library.audit import Finding, audit
from veizik.library.store import WeightsStore
from veizik.site.home import Home
from veizik_base.errors import InputError, IntegrityError
from veizik_base.report import Reporter
from veizik_installer.store import Installed, Store
from veizik_installer.verify import verify_pack
from veizik_manifests.catalogue import Model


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
        problems += [f"{f.path} ({f.model}) is {f.state}.\n{f.remedy}" for f in self.faults]
        if problems:
            changed = self.engine_error or any(fault.state == "changed" for fault in self.faults)
            raise (IntegrityError if changed else InputError)("\n".join(problems))


def verify_all(home: Home, reporter: Reporter) -> Verification:
    """Check everything, going on past a damaged file so that all problems can be listed."""
    store = Store(home.data)
    installed = store.installed() or store.require()
    models: tuple[Model, ...] = ()
    damage, files = None, 0
    try:
        with store.reading(installed):
            files = len(verify_pack(installed, sha256=True).files)
            models = checked_catalogue(store, installed).models
    except IntegrityError as error:
        damage = error
    return Verification(installed, files, damage, audit(models, WeightsStore(home), reporter))
