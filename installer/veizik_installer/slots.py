"""The versions that a machine keeps of an engine, model or client, and which are withdrawn."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Generic, NamedTuple, Protocol, Self, TypeVar

from msgspec.structs import replace

from veizik_base.errors import UnavailableError
from veizik_base.schema import Digest, Schema

CLIENT_KEY = "<client>"  # No model can have this key.


class VersionId(NamedTuple):
    """Names one version of the engine, of a model or of the client."""

    key: str  # the model's key, CLIENT_KEY, or empty for the engine
    version: str
    digest: str = ""  # of the signed manifest or catalogue, since a forgery can reuse a number

    @property
    def label(self) -> str:
        return f"{self.key.strip('<>') or 'engine'} {self.version}"

    @property
    def withdrawn_as(self) -> str:
        """The text by which an index withdraws this version: "X.Y.Z", or "KEY X.Y.Z"."""
        return f"{self.key} {self.version}".lstrip()


class Withdrawals(Schema, frozen=True):
    """The versions that may no longer run. Only `reason` decides whether a version is withdrawn."""

    versions: tuple[str, ...] = ()  # each a `VersionId.withdrawn_as`
    delisted: tuple[Digest, ...] = ()  # of versions that were kept here, and that the index lacks

    def reason(self, version: VersionId) -> str:
        """Return why the version may not run, or "" if it may."""
        if version.withdrawn_as in self.versions:
            return f"The publisher has withdrawn {version.label}."
        if version.digest in self.delisted:
            return (
                f"The publisher no longer lists this copy of {version.label}, "
                "which may have been signed with a stolen key."
            )
        return ""

    def refuse(self, version: VersionId, hint: str) -> None:
        """Raise UnavailableError with `hint` if the version is withdrawn."""
        if reason := self.reason(version):
            raise UnavailableError(reason, hint)

    def after_index(
        self, withdrawn: Iterable[str], listed: Iterable[Accepted], kept: Iterable[Accepted]
    ) -> Withdrawals:
        """Apply an index that withdraws and lists these versions, on a machine that has `kept`."""
        # A version that an update has replaced stays delisted, as a server may still be running it.
        known = {*self.delisted, *(it.id.digest for it in kept)}
        delisted = known - {it.id.digest for it in listed}
        return Withdrawals(tuple(withdrawn), tuple(sorted(delisted)))


class Accepted(Protocol):
    """A version whose digest and signer came from a verified index."""

    @property
    def id(self) -> VersionId: ...


_Version = TypeVar("_Version", bound=Accepted)


class Slot(Schema, Generic[_Version], frozen=True):
    """The versions of an engine, model or client. No withdrawn version is kept for a rollback."""

    offered: _Version | None = None  # the newest on offer; an engine is chosen anew each time
    current: _Version | None = None  # set once its files are whole
    previous: _Version | None = None  # what `rollback` returns to
    unreported: bool = False  # whether a rollback has switched, and not yet told the user
    held: _Version | None = None  # the model's version that `pull` and `update` keep to

    @property
    def in_use(self) -> _Version | None:
        return self.current or self.wanted

    @property
    def wanted(self) -> _Version | None:
        """The version that `pull` and `update` go to."""
        return self.held or self.offered

    @property
    def rollback_target(self) -> _Version | None:
        return self.current if self.unreported else self.previous

    @property
    def kept(self) -> list[_Version]:
        versions = (self.current, self.offered, self.previous, self.held)
        return list(dict.fromkeys(filter(None, versions)))

    def switched_to(self, version: _Version, withdrawals: Withdrawals) -> Self:
        """Make `version` current, and keep the version that was in use for a rollback."""
        earlier = (it for it in (self.current, self.previous) if it and it != version)
        previous = next((it for it in earlier if not withdrawals.reason(it.id)), None)
        held = version if self.held else None
        return replace(self, current=version, previous=previous, unreported=False, held=held)

    def without_withdrawn(self, withdrawals: Withdrawals) -> Self:
        """Drop a withdrawn `previous` or `held`. The others stay, so that a refusal can say why."""
        previous, held = (
            None if it and withdrawals.reason(it.id) else it for it in (self.previous, self.held)
        )
        return replace(self, previous=previous, held=held)
