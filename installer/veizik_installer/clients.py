"""Installs, updates, rolls back, repairs and removes the client, which is veizik itself.

The `veizik` command leads through one link to the client in use. That link is replaced only once
the record names the new client, its files are whole and it has started.
"""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from veizik_base import disk
from veizik_base.errors import (
    IntegrityError,
    MachineError,
    UnavailableError,
    UsageError,
    explaining,
    reading,
)
from veizik_base.hints import InstallCommand, ask_vendor, run
from veizik_base.platform.layouts import HERE
from veizik_base.platform.links import link_command, link_of, remove_command
from veizik_base.platform.machine import platform_name
from veizik_base.report import Reporter
from veizik_installer.choose import newest_client, replaces
from veizik_installer.index import Index, IndexEntry
from veizik_installer.installer import Installer, changing, finish_rollback
from veizik_installer.machine import version_key
from veizik_installer.slots import CLIENT_KEY, Slot
from veizik_installer.store import CLIENT_PROGRAM, AcceptedPack, Installed, Origin, Store
from veizik_manifests.digests import digest_file

# The first imports every listed command, and the second the code that updates and rolls back.
START_CHECKS = (("--version",), ("install-client", "--help"))
_START_SECONDS = 120
_SCRIPT_AGAIN = f"Get the publisher's newest {HERE.install_script}, and run it."


@dataclass(frozen=True, kw_only=True)
class ClientChange:
    """The field names are keys of `update --json`."""

    version: str
    version_before: str | None
    path: Path


class Clients:
    """The clients of one publisher in one store."""

    def __init__(self, store: Store, origin: Origin, reporter: Reporter) -> None:
        self.store, self.origin, self._reporter = store, origin, reporter
        self.publisher = store.publisher(origin.root_sha256)

    def installed(self) -> Installed | None:
        record = self.publisher.read()
        if record and record.client.current:
            return self.store.describe(self.origin, record, record.client.current)
        return None

    def install(self, archive: Path, command: Path, channel: str | None) -> ClientChange:
        """Check an archive against the signed index, install it, and link `command` to it.

        A newer client that is installed and intact stays. `channel` limits the client to it.
        """
        self._require_replaceable(command)
        with changing(self.store, self._reporter):
            installer = self._installer()
            with installer.connect() as (_, index):
                installer.follow(index, channel, None)
                wanted = _entry_of(
                    archive, index.in_channel(channel) if channel else index
                ).accepted
            record = installer.record
            record.withdrawals.refuse(wanted.id, _SCRIPT_AGAIN)
            current = record.client.current
            if (
                current
                and version_key(current.pack.version) > version_key(wanted.pack.version)
                and not record.withdrawals.reason(current.id)
                and installer.is_intact(current)
            ):
                self._reporter.note(f"The installed {current.id.label} is newer, so it stays.")
                wanted = current
            elif not installer.is_intact(wanted):
                self.publisher.archives.mkdir(exist_ok=True)
                shutil.copyfile(archive, self.publisher.archive(wanted.sha256))
                if not installer.restore(wanted):
                    raise IntegrityError(f"{archive} changed while it was read.", _SCRIPT_AGAIN)
            commands = sorted({*record.commands, str(command)})
            installer.save(replace(record, commands=tuple(commands)))
            change = self._switch(installer, wanted)
            installer.remember_origin()
            with explaining(f"write {command}", "Choose another folder with --prefix."):
                link_command(command, self.publisher.client_link)
            return change

    def update(self, channel: str | None) -> ClientChange | None:
        """Switch to the newest client of `channel`, or of the followed channel, if it is due."""
        with changing(self.store, self._reporter, keep_downloads=True):
            installer = self._installer()
            with installer.connect() as (release, index):
                record = installer.record
                current = record.client.current
                entry = newest_client(index.in_channel(channel or record.channel))
                if current and (reason := record.withdrawals.reason(current.id)):
                    self._reporter.warn(reason + ("" if entry else " Nothing replaces it."))
                if entry is None or (
                    current and not replaces(entry.accepted.id, current.id, record.withdrawals)
                ):
                    return None
                if not installer.is_intact(entry.accepted) and not installer.restore(
                    entry.accepted
                ):
                    installer.fetch(entry, release)
                change = self._switch(installer, entry.accepted)
        # Until now, an engine's download that was cut was kept, and with it every old archive.
        with changing(self.store, self._reporter):
            return change

    def rollback(self, report: Callable[[ClientChange], None]) -> None:
        """Swap the current and previous clients, as the engine's rollback does."""
        with changing(self.store, self._reporter):
            installer = self._installer()
            slot = installer.record.client
            if not slot.current or not (target := slot.rollback_target):
                raise UnavailableError(
                    "There is no earlier client to go back to.",
                    "A withdrawn client is never kept.",
                )
            if not installer.is_intact(target) and not installer.restore(target):
                raise IntegrityError(
                    f"The kept copy of {target.id.label} is damaged.",
                    f"{slot.current.id.label.capitalize()} stays in use.",
                )
            self._require_start(target)
            installer.roll_back(target.id)
        report(self._change(target, slot.current))
        finish_rollback(self.store, self.origin.root_sha256, CLIENT_KEY, self._reporter)

    def repair(self) -> bool:
        """Restore the client's files from its archive or the source. Return whether it had to."""
        with changing(self.store, self._reporter, keep_downloads=True):
            installer = self._installer()
            if unrecorded := self.publisher.has_unrecorded_client(installer.saved):
                with installer.connect():  # The index says which client the link leads to.
                    # The engine's repair saves a lost record, once it has put the engine back.
                    if not self.publisher.packs.exists():
                        installer.save()
            elif not (installer.saved and installer.saved.client.current):
                return False
            if not (wanted := installer.record.client.in_use):
                raise UnavailableError(
                    "The publisher offers no client for this machine.",
                    ask_vendor("Tell the publisher."),
                )
            intact = installer.is_intact(wanted)
            if not intact and not installer.restore(wanted):
                with installer.connect() as (release, index):
                    installer.record.withdrawals.refuse(wanted.id, run(InstallCommand("update")))
                    installer.fetch(next(it for it in index.clients if it.id == wanted.id), release)
            if self.publisher.has_unrecorded_client(installer.record):
                self._switch(installer, wanted)
            return unrecorded or not intact

    def uninstall(self, likely: Iterable[Path]) -> list[str]:
        """Remove the commands and every client that is not in use, and return their versions.

        `likely` is where to look for commands besides, since a record can be lost.
        """
        with changing(self.store, self._reporter):
            record, linked, own = None, self.publisher.linked_client(), self.publisher.command
            with suppress(IntegrityError):
                record = self.publisher.read()
            recorded = record.commands if record else ()
            found = {*map(Path, recorded), *likely}
            commands = [it for it in found if link_of(it) == self.publisher.client_link]
            for command in commands:
                remove_command(command)
            if linked and not (recorded or commands):
                self._reporter.warn(
                    f"No record says where the `veizik` link to {own} is. Delete it."
                )
            self.publisher.client_link.unlink(missing_ok=True)
            slot = record.client if record else Slot()
            if record:
                disk.remove(
                    self.publisher.archives
                )  # This makes room for the record on a full disk.
                self.publisher.write(replace(record, client=Slot(), commands=()))
            if linked and not slot.current:
                return [linked.name.partition("-client-")[0]]
            return [it.pack.version for it in (slot.current, slot.previous) if it]

    def _installer(self) -> Installer:
        installer = Installer(self.store, self.origin, self._reporter)
        installer.refresh_commands()  # A kill may have left a command behind the link.
        return installer

    def _switch(self, installer: Installer, accepted: AcceptedPack) -> ClientChange:
        self._require_start(accepted)
        record = installer.record
        # A link to `previous` would be read as a rollback.
        previous = None if record.client.previous == accepted else record.client.previous
        ready = replace(record.client, offered=accepted, previous=previous)
        installer.save(replace(record, client=ready))
        installer.link_client(accepted)
        switched = record.client.switched_to(accepted, record.withdrawals)
        installer.save(replace(record, client=switched))
        return self._change(accepted, record.client.current)

    def _change(self, accepted: AcceptedPack, before: AcceptedPack | None) -> ClientChange:
        return ClientChange(
            version=accepted.pack.version,
            version_before=before.pack.version if before else None,
            path=self.publisher.pack_folder(accepted),
        )

    def _require_start(self, accepted: AcceptedPack) -> None:
        """Raise MachineError unless the client can load its commands and the code that updates."""
        for arguments in START_CHECKS:
            self._require_success(accepted, arguments)

    def _require_success(self, accepted: AcceptedPack, arguments: Iterable[str]) -> None:
        command = [str(self.publisher.pack_folder(accepted) / CLIENT_PROGRAM), *arguments]
        try:
            done = subprocess.run(command, input=b"", capture_output=True, timeout=_START_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as cause:
            reason = getattr(cause, "strerror", f"no answer in {_START_SECONDS} seconds")
        else:
            if done.returncode == 0:
                return
            # veizik's own errors end with a line of advice, which follows the cause.
            last = " ".join(done.stderr.decode(errors="replace").strip().splitlines()[-2:])
            reason = last[-300:] or f"exit code {done.returncode}"
        raise MachineError(
            f"{accepted.id.label.capitalize()} does not start here, so it is not used: {reason}",
            ask_vendor("Tell the publisher."),
        )

    def _require_replaceable(self, command: Path) -> None:
        """Raise UsageError if `command` is a program that no client's install made."""
        link = link_of(command)
        if link == self.publisher.client_link or not os.path.lexists(command):
            return
        if not (link and link.match("publishers/*/client")):
            raise UsageError(
                f"{command} is another program, or a veizik from pip, so it is left alone.",
                "Remove it and try again, or choose another folder with --prefix.",
            )
        self._reporter.warn(f"This replaces {command}, which led to the client in {link}.")


def _entry_of(archive: Path, index: Index) -> IndexEntry:
    with reading(archive):
        sha256 = digest_file(archive).sha256
    entry = next((it for it in index.clients if it.sha256 == sha256), None)
    if entry is None:
        raise IntegrityError(
            f"{archive} is not a client that the publisher's signed index offers.", _SCRIPT_AGAIN
        )
    if entry.pack.platform != platform_name():
        raise MachineError(
            f"{archive} is for {entry.pack.platform}, and this is {platform_name()}.", _SCRIPT_AGAIN
        )
    return entry
