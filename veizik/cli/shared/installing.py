"""Installs and updates the engine within the administrator's policy, if there is one."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from veizik.cli import console
from veizik.site.home import POLICY_FILE
from veizik_base.errors import IntegrityError
from veizik_installer import install as installer
from veizik_installer.installer import InstallResult
from veizik_installer.origins import read_digest
from veizik_installer.sources import normalise
from veizik_installer.store import STABLE, Installed, Origin, Store

if TYPE_CHECKING:
    from veizik.site.policy import Policy


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `install`."""

    source: str | None = None
    root_sha256: str | None = None
    version: str | None = None
    backend: str | None = None
    channel: str | None = None
    hold: bool | None = None
    replace_source: bool = False

    def under(self, policy: Policy | None) -> Request:
        """Fill in what the policy requires. Raise NotAllowedError if an option contradicts it."""
        if policy is None:
            return self
        return replace(
            self,
            source=policy.choose("source", self.source and normalise(self.source)),
            root_sha256=policy.choose(
                "root_sha256", self.root_sha256 and read_digest(self.root_sha256)
            ),
            version=policy.choose("version", self.version),
            channel=policy.choose("channel", self.channel),
            replace_source=self.replace_source or bool(policy.root_sha256),
        )


def install_engine(
    store: Store, request: Request, policy: Policy | None, default: Origin | None
) -> InstallResult:
    def install(wanted: Request) -> InstallResult:
        return installer.install(
            store, **asdict(wanted), default=default, reporter=console.REPORTER
        )

    before = _installed(store)
    if not (policy and policy.channel and before) or before.channel in (STABLE, policy.channel):
        return install(request)
    # Neither a hold nor a rollback may keep a version from the channel that is now forbidden.
    outcome = install(replace(request, hold=False))
    installer.forget_previous(store, console.REPORTER)
    return replace(outcome, installed=install(request).installed) if request.hold else outcome


def update_engine(store: Store, policy: Policy | None) -> InstallResult:
    """Install the newest version, or the one that the policy requires."""
    if policy and policy.version and store.installed():
        console.note(f"The policy in {POLICY_FILE} requires engine {policy.version}.")
        return installer.install(store, version=policy.version, reporter=console.REPORTER)
    return installer.update(store, console.REPORTER)


def require_policy_source(store: Store, policy: Policy | None) -> None:
    """Raise NotAllowedError if the policy forbids the source or channel that the store follows."""
    if policy and (installed := _installed(store)):
        policy.require_source(installed)


def _installed(store: Store) -> Installed | None:
    with suppress(IntegrityError):  # `install` and `repair` mend a damaged record.
        return store.installed()
    return None
