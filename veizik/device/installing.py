"""Installs, updates, rolls back and repairs the engine within the administrator's policy."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from veizik.device import clients
from veizik.device.licensee import Licensee
from veizik.device.seat import give_up_seat
from veizik.site import Site, system, systemd
from veizik.site.folders import POLICY_FILE
from veizik.site.policy import Policy
from veizik_base.errors import InputError, IntegrityError
from veizik_base.files import read_text
from veizik_base.report import Reporter
from veizik_base.schema import JsonReader
from veizik_installer import install as installer
from veizik_installer import updates
from veizik_installer.addresses import normalise
from veizik_installer.installer import InstallResult
from veizik_installer.store import STABLE, Installed, Origin, Store
from veizik_manifests.manifest import PackId

# A distributor adds this file to its own wheel.
_DEFAULT_SOURCE = Path(__file__).parents[1] / "default_source.json"


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `install`."""

    source: str | None = None
    root_sha256: str | None = None
    version: str | None = None
    backend: str | None = None
    channel: str | None = None
    hold: bool | None = None
    model: str | None = None  # a model that the user named beside `version`
    replace_source: bool = False

    def under(self, policy: Policy) -> Request:
        """Fill in what the policy requires. Raise NotAllowedError if an option contradicts it."""
        digest = self.root_sha256 and installer.read_digest(self.root_sha256)
        return replace(
            self,
            source=policy.choose("source", self.source and normalise(self.source)),
            root_sha256=policy.choose("root_sha256", digest),
            version=policy.choose("version", self.version),
            channel=policy.choose("channel", self.channel),
            replace_source=self.replace_source or bool(policy.root_sha256),
        )


def install(site: Site, request: Request, reporter: Reporter) -> InstallResult:
    store, default, policy = Store(site.data), _default_origin(), site.policy
    request = request.under(policy)

    def attempt(wanted: Request) -> InstallResult:
        return installer.install(store, **asdict(wanted), default=default, reporter=reporter)

    before = _installed(store)
    if policy.channel and before and before.channel not in (STABLE, policy.channel):
        # Neither a hold nor a rollback may keep a version from the channel that is now forbidden.
        outcome = attempt(replace(request, hold=False))
        installer.forget_previous(store, reporter)
        if request.hold:
            outcome = replace(outcome, installed=attempt(request).installed)
    else:
        outcome = attempt(request)
    if site.system:
        system.open_to_accounts()
        systemd.add_timer(reporter)
    return outcome


def free_model(site: Site, key: str, reporter: Reporter) -> bool:
    """End a model's hold, and return whether it was held."""
    store = Store(site.data)
    if not (key and (installed := _installed(store)) and installed.slot(key).held):
        return False
    updates.hold_model(store, key, None, reporter)
    return True


def check(site: Site, reporter: Reporter) -> updates.Updates:
    """Return what `update` would change. A version that the policy requires counts as held."""
    policy, found = site.policy, updates.check(_allowed_store(site), reporter)
    found = replace(found, client=clients.pending(site, found.installed))
    if policy.version == found.installed.pack.version:
        return replace(found, held=True)
    if policy.version and policy.version != found.engine:
        found = replace(found, engine=policy.version, engine_size=0)
    return replace(found, held=False) if policy.version else found


def update(site: Site, reporter: Reporter) -> InstallResult:
    """Install the newest version, or the version that the policy requires."""
    policy, store = site.policy, _allowed_store(site)
    if policy.version and store.installed():
        reporter.note(f"The policy in {POLICY_FILE} requires engine {policy.version}.")
        return installer.install(store, version=policy.version, reporter=reporter)
    return installer.update(store, reporter)


def rollback(site: Site, reporter: Reporter, report: Callable[[InstallResult], None]) -> None:
    store = Store(site.data)
    if (installed := store.installed()) and (previous := installed.engine.rollback_target):
        site.policy.require_rollback(installed, previous.pack.version)
    installer.rollback(store, reporter, report)


def repair(site: Site, reporter: Reporter) -> InstallResult:
    outcome = installer.repair(_allowed_store(site), reporter)
    if site.system:
        system.open_to_accounts()
    return outcome


def uninstall(site: Site, reporter: Reporter, *, models: bool, seat: bool) -> list[PackId]:
    """Remove the packs, and return them. It can also forget the models and give up the seat."""
    store = Store(site.data)
    if seat:
        give_up_seat(Licensee.of(site, store.licensor()), reporter, force=True)
    removed = installer.uninstall(store, reporter, forget_models=models)
    if site.system:
        system.close_to_accounts()
        systemd.remove_timer(reporter)
    return removed


def _allowed_store(site: Site) -> Store:
    """Return the store. Raise NotAllowedError if the policy forbids its source or its channel."""
    store = Store(site.data)
    if installed := _installed(store):
        site.policy.require_source(installed)
    return store


def _installed(store: Store) -> Installed | None:
    with suppress(IntegrityError):  # `install` and `repair` mend a damaged record.
        return store.installed()
    return None


def _default_origin() -> Origin | None:
    if origin := clients.built_in_origin():
        return origin
    if not _DEFAULT_SOURCE.exists():
        return None
    reader = JsonReader(str(_DEFAULT_SOURCE), InputError, "Install veizik again.")
    origin = reader.parse(read_text(_DEFAULT_SOURCE, "default source", 1 << 16), Origin, newest=1)
    return Origin(normalise(origin.source), origin.root_sha256)
