"""Install, update, roll back, repair and uninstall.

Each takes the store's lock, prepares a complete folder beside the others, and only then replaces
one record. So wherever it is interrupted, the record names a complete version.
"""

import logging
import re
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from veizik_base import disk
from veizik_base.errors import IntegrityError, UnavailableError, UsageError
from veizik_base.hints import Hint, InstallCommand
from veizik_base.report import SILENT, Reporter
from veizik_installer.addresses import normalise
from veizik_installer.choose import choose, label, replaces
from veizik_installer.installer import (
    LET_GO,
    Installer,
    InstallResult,
    changing,
    finish_rollback,
    open_installer,
)
from veizik_installer.slots import Slot
from veizik_installer.store import HOW_TO_INSTALL, STABLE, Origin, Store
from veizik_installer.verify import verify_pack
from veizik_manifests.manifest import PackId

_LOG = logging.getLogger(__name__)


def install(
    store: Store,
    source: str | Path | None = None,
    root_sha256: str | None = None,
    *,
    version: str | None = None,
    backend: str | None = None,
    channel: str | None = None,
    hold: bool | None = None,
    model: str | None = None,
    replace_source: bool = False,
    default: Origin | None = None,
    reporter: Reporter = SILENT,
) -> InstallResult:
    """Install the pack that suits this machine.

    If `source` or `root_sha256` is left out, the remembered one is used, or else that of `default`.
    The channel and a hold are remembered too. `model` is a model that the user named beside
    `version`, which is refused if it could be that model's.
    """
    given = None if source is None else normalise(str(source))
    digest = None if root_sha256 is None else read_digest(root_sha256)
    _choose_origin(store, given, digest, replace_source, default)  # Fail before creating files.
    with changing(store, reporter):
        origin = _choose_origin(store, given, digest, replace_source, default)
        installer = Installer(store, origin, reporter)
        with installer.connect() as (release, index):
            if version and model and index.find_model(model, version):
                raise UsageError(
                    f"--version is the engine's, but {model} also has a version {version}.",
                    Hint(
                        InstallCommand(f"install {model}@{version}"),
                        " installs that version of the model, and ",
                        InstallCommand(f"install --version {version}"),
                        " that version of the engine.",
                    ),
                )
            installer.follow(index, channel, hold)
            record = installer.record
            current = record.engine.current.pack if record.engine.current else None
            offered = index.in_channel(record.channel)
            if version is None and current and record.held:
                # The hold outlasts a change of channel.
                version, offered = installer.held_version(), index
            choice = choose(
                offered,
                version=version,
                backend=backend,
                prefer=current.backend if current else "",
            )
            return installer.install(choice, release, index)


def update(store: Store, reporter: Reporter = SILENT) -> InstallResult:
    """Install the newest version, keeping the back end.

    It goes to an older version only if the installed one is no longer on offer. It also learns of
    new models, but fetches no weights.
    """
    with open_installer(store, reporter) as installer:
        current = installer.installed().pack
        with installer.connect() as (release, index):
            installed = installer.installed()
            if reason := installed.withdrawals.reason(installed.accepted.id):
                reporter.warn(reason)
            if installed.held:
                reporter.note(Hint(f"Engine {installer.held_version()} is held. ", LET_GO))
            else:
                choice = choose(index.in_channel(installed.channel), prefer=current.backend)
                if replaces(choice.entry.accepted.id, installed.accepted.id, installed.withdrawals):
                    return installer.install(choice, release, index)
                for warning in choice.warnings:
                    reporter.warn(warning)
            verify_pack(store.require())
            installer.fetch_catalogues(release, index, current)
            installer.save()
            return InstallResult(store.require(), False, current)


def rollback(
    store: Store,
    reporter: Reporter = SILENT,
    report: Callable[[InstallResult], None] = lambda outcome: None,
) -> InstallResult:
    """Swap the current and previous versions, without using the network.

    If this is stopped before `report` has told the user, the next call swaps nothing.
    """
    with open_installer(store, reporter) as installer:
        before = installer.installed()
        if (previous := before.engine.rollback_target) is None:
            raise UnavailableError(
                "There is no earlier version to go back to. A withdrawn version is never kept.",
                Hint(InstallCommand("install --version X.Y.Z"), " installs another version."),
            )
        if not installer.is_intact(previous) and not installer.restore(previous):
            again = InstallCommand(f"install --version {previous.pack.version}")
            raise IntegrityError(
                f"The kept copy of engine {label(previous.pack)} is damaged.",
                Hint(again, " downloads it again."),
            )
        installer.roll_back(previous.id)
        outcome = InstallResult(installer.installed(), previous != before.accepted, before.pack)
    report(outcome)
    finish_rollback(store, before.root_sha256, "", reporter)
    return outcome


def forget_previous(store: Store, reporter: Reporter = SILENT) -> None:
    """Delete the engine and client that `rollback` would go back to, and end the models' holds."""
    with open_installer(store, reporter) as installer:
        record = installer.record
        engine, client = (replace(it, previous=None) for it in (record.engine, record.client))
        models = {key: replace(slot, held=None) for key, slot in record.models.items()}
        installer.save(replace(record, engine=engine, client=client, models=models))


def repair(store: Store, reporter: Reporter = SILENT) -> InstallResult:
    """Restore a damaged pack from its kept archive, or from the source if that is not possible."""
    with open_installer(store, reporter) as installer:
        if installer.saved is None:
            reporter.warn("The record of the install is lost, so the engine is installed anew.")
            with installer.connect() as (release, index):
                return installer.install(choose(index.in_channel(STABLE)), release, index)
        current = installer.installed().accepted
        intact = installer.is_intact(current)
        if not intact and not installer.restore(current):
            reporter.note("The kept archive is damaged or missing, so it is fetched again.")
            with installer.connect() as (release, index):
                store.require()
                choice = choose(index, version=current.pack.version, backend=current.pack.backend)
                return installer.install(choice, release, index)
        if installer.models_are_intact():
            return installer.switch(current, changed=not intact)
        with installer.connect() as (release, index):
            installer.fetch_catalogues(release, index, current.pack)
            return installer.switch(current, changed=True)


def uninstall(
    store: Store, reporter: Reporter = SILENT, *, forget_models: bool = False
) -> list[PackId]:
    """Remove every publisher's packs. Keep the source, and the metadata that detects replays."""
    if not store.publishers():
        return []
    removed = []
    with changing(store, reporter):
        for publisher in store.publishers():
            disk.remove(publisher.archives)  # This makes room for the record on a full disk.
            try:
                record = publisher.read()
            except IntegrityError:
                publisher.delete_record()
                continue
            if record and (record.engine.kept or forget_models):
                models = {} if forget_models else record.models
                publisher.write(replace(record, engine=Slot(), held=False, models=models))
                removed += [accepted.pack for accepted in record.engine.kept]
    for folder in (
        path for publisher in store.publishers() for path in disk.entries(publisher.packs)
    ):
        reporter.warn(f"{folder} is still in use. Stop its engine, then uninstall again.")
    return removed


def read_digest(text: str) -> str:
    digest = text.strip().lower().removeprefix("sha256:")
    if not re.fullmatch(r"[0-9a-f]{64}", digest):
        raise UsageError(
            "--root-sha256 must be 64 hexadecimal digits.", "Copy it again from your publisher."
        )
    return digest


def _choose_origin(
    store: Store, source: str | None, digest: str | None, replacing: bool, default: Origin | None
) -> Origin:
    try:
        remembered = store.origin()
    except IntegrityError:
        if not (default or (source and digest)):
            raise
        remembered = None
    known = default if replacing and default and not (source or digest) else remembered or default
    if source is None:
        if known is None:
            raise UnavailableError("There is no source to install from.", HOW_TO_INSTALL)
        source = known.source
    if digest is None:
        if known is None:
            raise UsageError(
                "A new source needs --root-sha256.",
                "Ask the publisher for the digest; it must not come from the source itself.",
            )
        digest = known.root_sha256
    if remembered and digest != remembered.root_sha256 and not replacing:
        raise UsageError(
            f"This machine installs from {remembered.source}, which has another root of trust "
            f"({remembered.root_sha256}).",
            "To change publisher, add --replace-source. The old engine and activation are kept.",
        )
    _LOG.debug("The source is %s, and its root must have SHA-256 %s.", source, digest)
    return Origin(source, digest)
