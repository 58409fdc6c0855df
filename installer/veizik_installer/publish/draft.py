"""Builds the next set of metadata from this state and from whatever its destinations hold.

A state can be behind: a scheduled job refreshes from a copy, and releases may be made on another
machine. Versions must never go back and no release may be lost, so each destination is read first.
"""

import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from msgspec import structs
from tuf.api.metadata import Root, Targets  # type: ignore[attr-defined]

from veizik_base.errors import InputError, IntegrityError, MachineError, UsageError
from veizik_base.report import Reporter
from veizik_base.times import show_time
from veizik_installer.download import MissingError, read
from veizik_installer.index import MAX_INDEX_BYTES, Index
from veizik_installer.publish import metadata
from veizik_installer.publish.metadata import LIFETIMES, TIMESTAMP_NAME, MetadataSet, Signer, parse
from veizik_installer.publish.releases import Entry, with_channels
from veizik_installer.sources import Source
from veizik_manifests.keys import PublicKey

_LOG = logging.getLogger(__name__)
_MAX_LEAD = 1 << 32  # so that a thief can't use up the version numbers
_MAX_OVERRULED = 1000  # so that a thief's index can't make ours too large to fetch
_CLOCK_TOLERANCE = timedelta(days=1)  # Metadata expires by the clock that signs it.
_OVERWRITE = "If this state is the newest, add --overwrite to replace that metadata."


def is_due(role: str, expires: datetime, now: datetime) -> bool:
    """Return True once the role's metadata is in the last third of its lifetime."""
    return expires - now < LIFETIMES[role] / 3


def check_not_before(now: datetime, signed_at: datetime, where: str) -> None:
    """Raise MachineError if `now` is well before the time at which some metadata was signed."""
    if signed_at - now > _CLOCK_TOLERANCE:
        raise MachineError(
            f"This machine's time is {show_time(now.timestamp())}, but the metadata {where} was "
            f"signed on {show_time(signed_at.timestamp())}. Signed now, it would expire too soon.",
            "Set the clock. If it is right, and was wrong then, run "
            "`veizik publish refresh --overwrite` from an up-to-date copy of the state.",
        )


def check_agrees(now: datetime, other: datetime, name: str) -> None:
    """Raise MachineError if `now` is far from the time by the destination's own clock."""
    if abs(other - now) > _CLOCK_TOLERANCE:
        raise MachineError(
            f"This machine's time is {show_time(now.timestamp())}, but {name} says that it is "
            f"{show_time(other.timestamp())}.",
            "Set the clock, then try again.",
        )


def _merged(newer: Index, older: Index) -> Index:
    """Return `newer` with all that `older` has released, promoted, withdrawn or revoked."""
    lacking = [entry for entry in older.packs if not newer.find(entry.pack)]
    clients = [entry for entry in older.clients if not newer.find(entry.pack)]
    models = [entry for entry in older.models if not newer.find_model(entry.key, entry.version)]
    withdrawn = {*newer.withdrawn, *older.withdrawn}
    revoked = {*newer.revoked_signing_keys, *older.revoked_signing_keys}
    return structs.replace(
        newer,
        packs=(*_with_channels_of(newer.packs, older.packs), *lacking),
        models=(*_with_channels_of(newer.models, older.models), *models),
        withdrawn_models=tuple({*newer.withdrawn_models, *older.withdrawn_models}),
        clients=(*_with_channels_of(newer.clients, older.clients), *clients),
        withdrawn_clients=tuple({*newer.withdrawn_clients, *older.withdrawn_clients}),
        withdrawn=tuple(withdrawn),
        revoked_signing_keys=tuple(sorted(revoked)),
        amendments=tuple(sorted({*newer.amendments, *older.amendments})),
    )


def _with_channels_of(entries: Sequence[Entry], others: Sequence[Entry]) -> list[Entry]:
    channels = {other.sha256: other.channels for other in others}
    return [with_channels(entry, *channels.get(entry.sha256, ())) for entry in entries]


def _settings(index: Index) -> dict[str, str]:
    """Return the values that can't be merged, by the names that messages give them."""
    return {
        "pack key": index.pack_key.fingerprint,
        "licence service": index.licence_service,
        "authority key": index.licence_key.fingerprint,
        "rule on imports": "allow" if index.allow_import else "refuse",
        "rule on stock models": "offer" if index.stock_models else "leave out",
        "mirror": repr(index.mirror),
        "product's name": repr(index.product.name),
        "support address": repr(index.product.support),
    }


def _refuse_undoing(name: str, ours: Index, theirs: Index, *, ours_wins: bool) -> None:
    """Raise UsageError if a merge would replace a value that the winner has never seen."""
    winner, loser = (ours, theirs) if ours_wins else (theirs, ours)
    here, there = _settings(ours), _settings(theirs)
    differences = "".join(
        f"\n  The {key} is {here[key]} here, and {there[key]} there."
        for key in here
        if here[key] != there[key]
    )
    if not differences or set(loser.amendments) <= set(winner.amendments):
        return
    raise UsageError(
        f"Publishing would undo a `rotate pack` or an `amend`, because this state and {name} have "
        f"been changed separately.{differences}",
        "First refresh the copy of the state whose values are wrong, so that it holds all that its "
        "destinations do. Then run `veizik publish refresh --overwrite --to DESTINATION` from the "
        "copy whose values are right, for each destination. Last, refresh the first copy again, "
        "which adds its releases and withdrawals back.",
    )


class Draft:
    def __init__(
        self, ours: MetadataSet, signer: Signer, now: datetime, reporter: Reporter
    ) -> None:
        self._ours, self._signer, self._now, self._reporter = ours, signer, now, reporter
        self._roots = list(ours.roots)
        self._targets, self._index = ours.targets, ours.index
        self._targets_version = ours.signed["targets"].version
        self._online_version = ours.signed["timestamp"].version
        self._older_indexes: list[bytes] = []
        self._must_sign = False
        self.index = Index.parse(ours.index)
        self.merged_from: list[str] = []

    @property
    def root(self) -> Root:
        return parse(self._roots[-1], Root).signed

    def merge(self, name: str, source: Source, *, overwrite: bool) -> None:
        """Merge in the roots, version numbers and index that the destination `name` serves."""
        self._merge_roots(name, metadata.read_roots(source))
        try:
            if read(source.file(TIMESTAMP_NAME), MAX_INDEX_BYTES) == self._ours.timestamp:
                return
        except MissingError:
            return
        try:
            theirs = replace(MetadataSet.read(source), roots=tuple(self._roots))
            signed = theirs.signed
            if max(it.version for it in signed.values()) > self._online_version + _MAX_LEAD:
                raise IntegrityError("Its version numbers are far ahead, as after a theft of keys.")
            if not overwrite:
                check_not_before(self._now, theirs.signed_at, f"at {name}")
            self._online_version = max(
                self._online_version, signed["timestamp"].version, signed["snapshot"].version
            )
            self._merge_index(name, theirs, signed["targets"].version, overwrite)
        except (IntegrityError, MissingError) as cause:
            if not overwrite:
                raise IntegrityError(
                    f"The metadata at {name} can't be built on. {cause.message}", _OVERWRITE
                ) from cause
            _LOG.debug("Overwriting the metadata at %s. %s", name, cause.message)

    def _merge_roots(self, name: str, theirs: Sequence[bytes]) -> None:
        if theirs and theirs[0] != self._roots[0]:
            raise UsageError(
                f"{name} holds the releases of another publisher: its 1.root.json differs.",
                "Release to an empty folder or repository, or use that publisher's --state.",
            )
        for number, root in enumerate(theirs[1:], 1):
            if number == len(self._roots) and metadata.is_next_root(self._roots[-1], root):
                self._roots.append(root)
            elif self._roots[number : number + 1] != [root]:
                raise IntegrityError(
                    f"{number + 1}.root.json at {name} does not follow from this state's roots.",
                    "Use the state that signed it. If none of yours did, delete it there.",
                )

    def _merge_index(self, name: str, theirs: MetadataSet, version: int, overwrite: bool) -> None:
        if theirs.targets == self._targets:
            return
        newer = version >= self._targets_version
        if newer:
            # If two different files have the same version, neither may be served again.
            self._must_sign |= overwrite or version == self._targets_version
            self._targets_version = version
        trusted = metadata.is_trusted(self.root, theirs.targets, Targets)
        if newer and not trusted and not overwrite:
            raise IntegrityError("Its index is not signed by the targets key.")
        roots = (parse(root, Root).signed for root in self._roots)
        if not any(metadata.is_trusted(root, theirs.targets, Targets) for root in roots):
            return
        index = Index.parse(theirs.index)
        if overwrite:
            # This lets the other copy of the state see that its changes were replaced on purpose.
            unseen = sorted(set(index.amendments) - set(self.index.amendments))
            self._add_amendments(unseen[:_MAX_OVERRULED])
            return
        _refuse_undoing(name, self.index, index, ours_wins=not newer)
        if newer:
            self.index = _merged(index, self.index)
            self._older_indexes.insert(0, self._index)
            self._targets, self._index = theirs.targets, theirs.index
            self.merged_from.append(name)
        elif trusted:
            # This state may have run ahead on another destination, and so have missed a change.
            before = self._index_bytes()
            self.index = _merged(self.index, index)
            self._older_indexes.append(theirs.index)
            if self._index_bytes() != before:
                self.merged_from.append(name)

    def amend(self, index: Index) -> None:
        """Replace the index with one that may have other settings, such as another pack key."""
        old, self.index = self.index, index
        if _settings(index) != _settings(old):
            self._add_amendments([secrets.token_hex(8)])

    def _add_amendments(self, ids: Sequence[str]) -> None:
        self.index = structs.replace(
            self.index, amendments=tuple(sorted((*self.index.amendments, *ids)))
        )

    def _index_bytes(self) -> bytes:
        return self.index.to_bytes(self._index, *self._older_indexes)

    def replace_keys(
        self, new_keys: Mapping[str, Sequence[PublicKey]], threshold: int | None = None
    ) -> None:
        self._roots.append(self._signer.root(self._roots[-1], new_keys, threshold))

    def sign(self) -> MetadataSet:
        """Sign the draft, using an offline key only if what it signs has changed or is due."""
        if self._can_renew("root", self.root.expires):
            self.replace_keys({})
        changed = self._index_bytes() != Index.parse(self._index).to_bytes(self._index)
        if (
            changed
            or self._must_sign
            or not metadata.is_trusted(self.root, self._targets, Targets)
            or self._can_renew("targets", parse(self._targets, Targets).signed.expires)
        ):
            self._index = self._index_bytes()
            self._targets = self._signer.targets(self.root, self._index, self._targets_version + 1)
        return self._signer.complete(
            self._roots, self._targets, self._index, self._online_version + 1
        )

    def _can_renew(self, role: str, expires: datetime) -> bool:
        if not is_due(role, expires, self._now):
            return False
        try:
            self._signer.keys_for(self.root, role)
        except InputError as cause:
            when = show_time(expires.timestamp())
            if expires <= self._now:
                raise InputError(
                    f"The {role} metadata expired on {when}. {cause.message}", cause.hint
                ) from cause
            self._reporter.warn(
                f"The {role} metadata expires on {when}. Before then, run "
                "`veizik publish refresh` where the offline keys are."
            )
            return False
        return True
