"""The commands that create a publisher, sign its packs and models, and change what it offers."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace
from tuf.api.metadata import Root  # type: ignore[attr-defined]

from veizik_base import disk
from veizik_base.blobs import open_store
from veizik_base.errors import UsageError
from veizik_base.platform.accounts import close_to_others
from veizik_base.platform.files import sync
from veizik_base.schema import DIGEST, JsonReader
from veizik_installer.index import Index, IndexEntry, ModelEntry
from veizik_installer.publish import releases
from veizik_installer.publish.draft import Draft
from veizik_installer.publish.keys import ONLINE_ROLES, ROLES
from veizik_installer.publish.metadata import Signer, keys_of, parse
from veizik_installer.publish.state import DestinationName, PublisherState, refuse_served
from veizik_installer.slots import VersionId
from veizik_installer.store import STABLE
from veizik_manifests.keys import PrivateKey, PublicKey
from veizik_manifests.manifest import PackId, Requirements
from veizik_manifests.model_package import ModelPackage
from veizik_manifests.product import Product

MAX_ROOT_KEYS = 16


class Publisher(PublisherState):
    """Signs packs and models. Each method that publishes returns its destinations."""

    def init(
        self,
        licence_service: str,
        licence_key: PublicKey,
        *,
        root_keys: int = 1,
        root_threshold: int = 1,
        encrypt: bool = False,
        product: Product | None = None,
        stock_models: bool = True,
        mirror: str = "",
    ) -> None:
        _check_threshold(root_keys, root_threshold)
        with disk.changing(self.folder, self._reporter):
            self.refuse_if_exists()
            made = {role: self._make_keys(role, root_keys, encrypt) for role in ROLES}
            pack_key = made.pop("pack")[0]
            index = Index(licence_service, licence_key, pack_key, product=product or Product())
            index = replace(index, stock_models=stock_models, mirror=mirror)
            signer = Signer(self._keys, self._clock())
            root = signer.root(None, made, root_threshold)
            targets = signer.targets(parse(root, Root).signed, index.to_bytes(), 1)
            self._remember(encrypt=encrypt, destinations=[])
            # The rename comes last, because it marks the state as complete.
            fresh = self.folder / ".metadata"
            signer.complete([root], targets, index.to_bytes(), 1).write(fresh)
            fresh.rename(self._metadata_dir)
            self._keep_private()
            sync(self.folder)

    def refuse_if_exists(self) -> None:
        if self.exists:
            raise UsageError(
                f"{self.folder} already holds a publisher, whose keys must not be replaced.",
                "`veizik publish status` describes it. For a new one, choose another --state.",
            )

    def prepare(self, pack: PackId) -> PrivateKey:
        """Check that `pack` can be signed, and return the key. Call it before a long build."""
        JsonReader("The pack's name", UsageError, "Correct it.").convert(pack.to_json(), PackId)
        index = self.index
        if index.is_withdrawn(pack) or index.find(pack):
            raise UsageError(
                f"{pack.file_name} can't be made: that version has been released or withdrawn.",
                "Choose a new --version.",
            )
        return self._keys.open("pack", [index.pack_key])[0]

    def pack(self, folder: Path, pack: PackId, engine: str, requires: Requirements) -> IndexEntry:
        """Sign the files in `folder`. The pack waits in the state for the next release."""
        self.prepare(pack)
        with disk.changing(self.folder, self._reporter):
            return self.packs.sign(folder, pack, engine, requires, self.prepare(pack))

    def prepare_model(self, key: str, version: str) -> PrivateKey:
        """Check that this version of a model can be signed, and return the key."""
        index, label = self.index, VersionId(key, version).withdrawn_as
        if index.find_model(key, version) or label in index.withdrawn_models:
            raise UsageError(f"{label} has been released or withdrawn.", "Choose a new --version.")
        return self._keys.open("pack", [index.pack_key])[0]

    def add_model(self, package: ModelPackage, paths: Sequence[Path]) -> ModelEntry:
        """Copy the package's files from `paths`, and sign it. It waits for the next release."""
        self.prepare_model(package.key, package.version)
        with disk.changing(self.folder, self._reporter):
            return self.models.sign(
                package, paths, self.prepare_model(package.key, package.version)
            )

    def release(
        self, to: DestinationName = None, *, channel: str = STABLE, weights_to: str | None = None
    ) -> list[str]:
        """Publish the packs and models that wait. Private weights are stored first."""
        with self._publishing(to, required=True, releasing=channel) as (draft, destinations):
            packs, models = self.packs.waiting(draft.index), self.models.waiting(draft.index)
            if not (packs or draft.index.packs or draft.index.clients):
                raise UsageError("There is no pack to release.", "Run `veizik publish pack` first.")
            releases.refuse_unseen_privacy(self.index, draft.index, models)
            taken = {entry.tag for entry in (*draft.index.packs, *draft.index.clients)}
            for destination in destinations.values():
                taken |= destination.tags()
                for entry in packs:
                    destination.check(entry.pack.file_name, entry.size)
            draft.index = releases.with_released(draft.index, packs, models, channel, taken)
            self._store_private_weights(draft.index, models, weights_to, list(destinations))
            releases.warn_of_missing_engines(draft.index, self._reporter)
        return list(destinations)

    def _store_private_weights(
        self, index: Index, new: Sequence[ModelEntry], given: str | None, destinations: list[str]
    ) -> None:
        location = self.weights_location if given is None else given
        if given is None and not location:
            if private := [entry.label for entry in new if entry.private]:
                raise UsageError(
                    f"{private[0]} is private, so its weights need a place of their own.",
                    "Add --weights-to FOLDER or s3://BUCKET/PREFIX, and give the same place to "
                    "`veizik licensing serve --weights`.",
                )
            return
        store = open_store(location)
        refuse_served(store.location, [*destinations, *self.destinations])
        if store.location[0] == "/":
            self._close_store(Path(store.location), index)
        self.models.upload(store, [entry for entry in index.offered_models if entry.private])
        self._remember(weights_to=store.location)

    def _close_store(self, store: Path, index: Index) -> None:
        """Make the folder of private weights, and close it to all but a group that it was given.

        If it also holds other things, only the models' folders in it are closed.
        """
        for folder in (store, *(store / it.key for it in index.offered_models if it.private)):
            folder.mkdir(parents=True, exist_ok=True)
        models = {store / entry.key for entry in index.models}
        others = set(disk.entries(store)) - models - set(store.glob("_*.json"))
        folders = sorted(models) if others else [store]
        if names := shlex.join(
            str(it) for it in folders if close_to_others(it, spare_chosen_group=True)
        ):
            self._reporter.warn(
                f"Other accounts can no longer read {names}. If the licence service runs as "
                f"another account, give its group access: chgrp GROUP {names} && chmod g+rx {names}"
            )

    def promote(
        self, key: str | None, version: str, channel: str = STABLE, to: DestinationName = None
    ) -> list[str]:
        """Offer a released version of the engine, or of the model `key`, in another channel."""
        with self._publishing(to, releasing=channel) as (draft, destinations):
            draft.index = releases.with_promoted(draft.index, key, version, channel)
            releases.warn_of_missing_engines(draft.index, self._reporter)
        return list(destinations)

    def promote_client(
        self, version: str, channel: str = STABLE, to: DestinationName = None
    ) -> list[str]:
        with self._publishing(to, releasing=channel) as (draft, destinations):
            draft.index = releases.with_promoted_client(draft.index, version, channel)
        return list(destinations)

    def refresh(self, to: DestinationName = None) -> list[str]:
        """Re-sign with the online keys. Renew the root and targets too, if due and possible."""
        with self._publishing(to, required=True) as (_, destinations):
            return list(destinations)

    def withdraw(self, version: str, to: DestinationName = None) -> list[str]:
        with self._publishing(to) as (draft, destinations):
            index = draft.index
            draft.index = replace(index, withdrawn=(*index.withdrawn, version))
            self._warn_of_withdrawal(version, index.packs, draft.index.offered)
        return list(destinations)

    def withdraw_client(self, version: str, to: DestinationName = None) -> list[str]:
        with self._publishing(to) as (draft, destinations):
            index = draft.index
            draft.index = replace(index, withdrawn_clients=(*index.withdrawn_clients, version))
            self._warn_of_withdrawal(version, index.clients, draft.index.offered_clients)
        return list(destinations)

    def _warn_of_withdrawal(
        self, version: str, released: Sequence[IndexEntry], left: Sequence[IndexEntry]
    ) -> None:
        versions = list(dict.fromkeys(entry.pack.version for entry in released))
        if version not in versions:
            # A thief may have released it elsewhere.
            self._reporter.warn(
                f"Version {version} is not in the index, but is withdrawn all the same. "
                f"Released so far: {', '.join(versions) or 'nothing'}."
            )
        if not left:
            self._reporter.warn("No other version is on offer. Release a new one soon.")

    def withdraw_model(self, key: str, version: str, to: DestinationName = None) -> list[str]:
        label = VersionId(key, version).withdrawn_as
        with self._publishing(to) as (draft, destinations):
            index = draft.index
            known = dict.fromkeys(it.label for it in (*index.models, *self.models.entries()))
            if label not in known and label not in index.withdrawn_models:
                raise UsageError(f"There is no {label}.", "`veizik publish model list` lists them.")
            draft.index = replace(index, withdrawn_models=(*index.withdrawn_models, label))
            if all(entry.key != key for entry in draft.index.offered_models):
                self._reporter.warn(f"No other version of {key} is on offer.")
        return list(destinations)

    def amend(
        self,
        licence_service: str | None = None,
        licence_key: PublicKey | None = None,
        to: DestinationName = None,
        *,
        revoke: Sequence[str] = (),
        allow_import: bool | None = None,
        stock_models: bool | None = None,
        mirror: str | None = None,
        product_name: str | None = None,
        support: str | None = None,
    ) -> list[str]:
        """Change the settings in the index that are given, and revoke keys."""
        fingerprints = set(map(_read_fingerprint, revoke))
        with self._publishing(to) as (draft, destinations):
            old = draft.index
            if old.licence_key.fingerprint in fingerprints:
                raise UsageError(
                    "That is the fingerprint of the authority key, not of a signing key.",
                    "Give the one that `veizik licensing rotate-key` says it has replaced.",
                )
            new = replace(
                old,
                licence_service=licence_service or old.licence_service,
                licence_key=licence_key or old.licence_key,
                revoked_signing_keys=tuple(sorted({*old.revoked_signing_keys, *fingerprints})),
                allow_import=old.allow_import if allow_import is None else allow_import,
                stock_models=old.stock_models if stock_models is None else stock_models,
                mirror=old.mirror if mirror is None else mirror,
                product=old.product.changed(product_name, support),
            )
            draft.amend(new)
        if new.licence_key != old.licence_key:
            self._reporter.warn(
                "That is another authority key. Unless `veizik licensing rotate-key --authority` "
                "made it, every device will have to activate again."
            )
        return list(destinations)

    def rotate(
        self,
        role: str,
        to: DestinationName = None,
        *,
        root_keys: int | None = None,
        root_threshold: int | None = None,
    ) -> list[str]:
        """Replace a role's keys. The old key files stay, but nothing trusts them."""
        if role not in ROLES:
            raise UsageError(f"There is no role {role!r}.", f"Choose from {', '.join(ROLES)}.")
        if role != "root" and (root_keys or root_threshold):
            raise UsageError("Only the root has several keys.", "Use `publish rotate root`.")
        with self._publishing(to) as (draft, destinations):
            if role == "targets" and draft.merged_from:
                # Whoever stole the old key may have signed it.
                raise UsageError(
                    f"{draft.merged_from[0]} holds an index that this state has not seen.",
                    "If it is yours, run `veizik publish refresh` first. If not, add --overwrite.",
                )
            present = draft.root.roles["root"]
            keys, threshold = root_keys or len(present.keyids), root_threshold or present.threshold
            _check_threshold(keys, threshold)
            # Fail before making a key, if the keys that must approve it are missing.
            authority = "targets" if role == "pack" else "root"
            Signer(self._keys, self._clock()).keys_for(draft.root, authority)
            made = self._make_keys(role, keys, self._settings().encrypt)
            if role == "pack":
                draft.amend(replace(draft.index, pack_key=made[0]))
            else:
                draft.replace_keys({role: made, **self._replace_lost(draft, role)}, threshold)
        return list(destinations)

    def _replace_lost(self, draft: Draft, rotated: str) -> dict[str, list[PublicKey]]:
        """Replace the other online key too if it is lost, because publishing needs both."""
        if rotated not in ONLINE_ROLES:
            return {}
        (other,) = set(ONLINE_ROLES) - {rotated}
        if any(self._keys.find(other, key) for key in keys_of(draft.root, other)):
            return {}
        self._reporter.warn(f"The {other} key is missing too, so it is replaced as well.")
        return {other: [self._keys.make(other, encrypt=False)]}

    def _make_keys(self, role: str, root_keys: int, encrypt: bool) -> list[PublicKey]:
        wanted = root_keys if role == "root" else 1
        return [self._keys.make(role, encrypt=encrypt) for _ in range(wanted)]


def _check_threshold(keys: int, threshold: int) -> None:
    if not 1 <= threshold <= keys <= MAX_ROOT_KEYS:
        raise UsageError(
            f"The root can't need {threshold} signatures from {keys} keys.",
            f"Keep --root-threshold from 1 to --root-keys, and that to {MAX_ROOT_KEYS} at most.",
        )


def _read_fingerprint(text: str) -> str:
    fingerprint = text.strip().lower()
    if not DIGEST.fullmatch(fingerprint):
        raise UsageError(
            "A signing key's fingerprint must be 64 hexadecimal digits.",
            "Copy it from the output of `veizik licensing rotate-key`.",
        )
    return fingerprint
