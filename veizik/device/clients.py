"""Finds the client that a command acts on, and changes it within the administrator's policy.

A client belongs to the store that it was installed in, whatever VEIZIK_HOME says now, and only
that store's owner changes it. A client that is in no store, as in a vendor's application, and an
install by pip are never changed.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from veizik.site import Site, home_folder, system, systemd
from veizik.site.client import running_client
from veizik.site.installed_client import find_client, hold_client, store_of
from veizik_base import disk
from veizik_base.errors import IntegrityError, UnavailableError, UsageError
from veizik_base.hints import Hint, InstallCommand, run
from veizik_base.platform.accounts import is_anothers, share_new_files
from veizik_base.platform.layouts import HERE
from veizik_base.platform.links import accounts_prefix, delete_after_exit
from veizik_base.report import Reporter
from veizik_installer.addresses import normalise
from veizik_installer.choose import replaces
from veizik_installer.clients import ClientChange, Clients
from veizik_installer.slots import CLIENT_KEY, VersionId
from veizik_installer.store import CLIENT_PROGRAM, Origin, PublisherFolder, PublisherRecord, Store
from veizik_installer.updates import ClientUpdate

_SCRIPT = HERE.install_script
_BY_PIP = (
    f"`update` never changes a veizik that pip installed. Run the publisher's {_SCRIPT} for a "
    "client that updates itself, or upgrade with `pip install --upgrade`."
)
_NOT_INSTALLED = f"{_SCRIPT} did not install this client. Update the program that it came with."


def default_prefix(for_system: bool) -> Path:
    return Path("/usr/local") if for_system else accounts_prefix(home_folder())


def install(
    site: Site, archive: Path, source: str | None, command: Path, reporter: Reporter
) -> ClientChange:
    """Install the running client from its archive, and make `command` lead to it."""
    if (client := running_client()) is None:
        raise UsageError("This veizik is not a client.", f"Run the publisher's {_SCRIPT}.")
    store, policy, root = Store(site.data), site.policy, client.root_sha256
    policy.choose("root_sha256", root)
    # The script always names a source, so the policy's mirror replaces it and is no contradiction.
    if not (source := policy.choose("source", None) or source or client.source):
        raise UsageError("This client has no source built in.", "Add --source.")
    origin, remembered = Origin(normalise(source), root), _remembered(store)
    if remembered and remembered.root_sha256 != root and not policy.root_sha256:
        change = f"install --replace-source --source {origin.source} --root-sha256 {root}"
        raise UsageError(
            f"{site.data} installs from {remembered.source}, which is another publisher.",
            Hint(
                "To keep both, set VEIZIK_HOME to another folder. To change publisher, first run ",
                InstallCommand(change),
                ".",
            ),
        )
    outcome = Clients(store, origin, reporter).install(archive, command, policy.channel)
    if site.system:
        system.share_files()
        if systemd.timer_is_enabled():
            systemd.add_timer(reporter)
    return outcome


def built_in_origin() -> Origin | None:
    """Return the running client's publisher, with the source that it was installed from."""
    if (client := running_client()) is None:
        return None
    remembered = (store := store_of(client)) and _remembered(store)
    if remembered and remembered.root_sha256 == client.root_sha256:
        return remembered
    return Origin(normalise(client.source), client.root_sha256) if client.source else None


def update(site: Site, reporter: Reporter) -> ClientChange | None:
    """Switch to the newest client, if this account may. The running process keeps its files."""
    clients = None if _is_pips(site) else _changeable(site, reporter)
    return clients.update(site.policy.channel) if clients else None


def rollback(site: Site, reporter: Reporter, report: Callable[[ClientChange], None]) -> None:
    if (clients := _changeable(site, reporter)) is None:
        kind = UsageError if find_client(site) else UnavailableError
        raise kind("There is no client here to roll back.", _by_hand(site, "rollback --client"))
    clients.rollback(report)


def repair(site: Site, reporter: Reporter) -> bool:
    """Restore the client's files, if this account may. Return whether they were damaged."""
    clients = _changeable(site, reporter)
    return clients.repair() if clients else False


def awaits_engine(site: Site) -> bool:
    """Return whether there is a client and no engine, which a lost record does not prove."""
    store = Store(site.data)
    with suppress(IntegrityError, UnavailableError):
        if store.origin():
            store.licensor()  # It raises if the record is lost.
        return store.installed() is None and find_client(site) is not None
    return False


def uninstall(site: Site, reporter: Reporter) -> list[str]:
    """Remove the clients in this site's store, and return their versions. See `delete_running`."""
    store, removed, running = Store(site.data), [], running_client()
    hold_client()
    likely = [default_prefix(site.system) / CLIENT_PROGRAM]
    likely += [Path(found)] if (found := shutil.which("veizik")) else []
    for publisher in (it for it in store.publishers() if it.clients.is_dir()):
        removed += Clients(store, Origin("", publisher.path.name), reporter).uninstall(likely)
        for folder in disk.entries(publisher.clients):
            if running is None or folder.resolve() != running.path:
                reporter.warn(_in_use(folder))
    return removed


def delete_running(reporter: Reporter) -> None:
    """Delete the running client if it was uninstalled. Nothing can be imported afterwards."""
    client, mark = running_client(), hold_client()
    if client is None or mark is None or not store_of(client):
        return
    if PublisherFolder(client.path.parents[1]).linked_client() is None:
        os.close(mark)
        try:
            disk.remove_unless_in_use(client.path)
        except BlockingIOError:
            reporter.warn(_in_use(client.path))
        except PermissionError:
            if not delete_after_exit(client.path):
                raise


def pending(site: Site, record: PublisherRecord) -> ClientUpdate | None:
    """Return what a publisher's fresh record says of the client, or None if it is up to date."""
    offered, by_pip = record.client.offered, _is_pips(site)
    found = None if by_pip else find_client(site)
    mine: VersionId | None = None
    if found:
        if (own := found[1].read()) is None or own.root_sha256 != record.root_sha256:
            return None
        mine = own.client.current.id if own.client.current else None
    elif client := running_client():
        if client.root_sha256 != record.root_sha256:
            return None
        mine = VersionId(CLIENT_KEY, client.version)
    withdrawn = bool(mine and record.withdrawals.reason(mine))
    if not withdrawn and (
        offered is None or (mine and not replaces(offered.id, mine, record.withdrawals))
    ):
        return None
    return ClientUpdate(
        installed=mine.version if mine else None,
        offered=offered.pack.version if offered else None,
        withdrawn=withdrawn,
        by_hand=_BY_PIP if by_pip else _by_hand(site, "update"),
    )


def _by_hand(site: Site, command: str) -> str:
    """Return who can change the client, or "" if this account's commands can."""
    if (found := find_client(site)) is None:
        return _NOT_INSTALLED if running_client() else _BY_PIP
    folder = found[0].folder
    if not is_anothers(folder) and os.access(folder, os.W_OK):
        return ""
    if site.ephemeral:
        return "Build the image again with the newest install.sh."
    if _is_systems(found[0]):
        return f"An administrator does it with `sudo veizik {command} --system`."
    return run(InstallCommand(command), f" as the owner of {folder}.")


def _changeable(site: Site, reporter: Reporter) -> Clients | None:
    if (found := find_client(site)) is None or _by_hand(site, ""):
        return None
    (store, publisher), policy = found, site.policy
    root = publisher.path.name
    origin = _remembered(store)
    if origin is None or origin.root_sha256 != root:
        origin = built_in_origin()
    if origin is None or origin.root_sha256 != root or policy.root_sha256 not in (None, root):
        reporter.note(f"The client in {publisher.clients} is another publisher's, so it stays.")
        return None
    hold_client()
    if _is_systems(store):
        share_new_files()
    return Clients(store, Origin(policy.choose("source", None) or origin.source, root), reporter)


def _is_pips(site: Site) -> bool:
    """Return whether `update` means an install by pip, and not a client in the same store."""
    return running_client() is None and site != Site.of_system()


def _is_systems(store: Store) -> bool:
    return store.folder.resolve() == Site.of_system().data.resolve()


def _remembered(store: Store) -> Origin | None:
    with suppress(IntegrityError):  # An install writes a damaged source.json anew.
        return store.origin()
    return None


def _in_use(folder: Path) -> str:
    return f"{folder} is still in use. Stop the programs that run from it, then delete it."
