"""Knows accounts by their security identifiers, and keeps them apart by access control lists."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import win32api
import win32con
import win32security as security

from veizik_base.platform.windows.calls import machine_setting, os_errors

Account = str
# Any account may make a folder in C:\ or in ProgramData.
ADMINISTRATORS_ROOT = Path(
    machine_setting(r"SOFTWARE\Microsoft\Windows\CurrentVersion", "ProgramFilesDir"), "veizik"
)
_SYSTEM, _ADMINISTRATORS, _OWNER = "S-1-5-18", "S-1-5-32-544", "S-1-3-4"
_OWNER_AND_LIST = security.OWNER_SECURITY_INFORMATION | security.DACL_SECURITY_INFORMATION


@cache
def account_id() -> Account:
    return account_of(win32api.GetCurrentProcessId())


def account_of(pid: int) -> Account:
    with os_errors():
        process = win32api.OpenProcess(win32con.PROCESS_QUERY_LIMITED_INFORMATION, False, pid)
        token = security.OpenProcessToken(process, security.TOKEN_QUERY)
        return _text(security.GetTokenInformation(token, security.TokenUser)[0])


def _own_new_files() -> None:
    """An elevated process would give them to the administrators, and so lock its account out."""
    with suppress(OSError), os_errors():
        rights = security.TOKEN_QUERY | security.TOKEN_ADJUST_DEFAULT
        token = security.OpenProcessToken(win32api.GetCurrentProcess(), rights)
        account = security.GetTokenInformation(token, security.TokenUser)[0]
        security.SetTokenInformation(token, security.TokenOwner, account)


_own_new_files()


def account_name() -> str:
    return str(win32api.GetUserName())


def group_ids() -> list[int]:
    return []  # No group decides which GPUs an account may use.


def is_administrator() -> bool:
    return False  # There is no system install to administer.


def is_private(path: Path) -> bool:
    owner, allowed = _security(path)
    return _is_own(owner) and allowed <= {account_id(), _SYSTEM, _ADMINISTRATORS, _OWNER}


def is_anothers(path: Path) -> bool:
    with suppress(OSError):
        return not _is_own(_security(path)[0])
    return False


def close_to_others(path: Path, *, spare_chosen_group: bool = False) -> bool:
    with suppress(OSError), os_errors():  # It is absent, or its disk has no permissions.
        if not is_private(path) and not is_anothers(path):
            # All access for the account and the system, here and below, and none inherited.
            text = f"D:P(A;OICI;FA;;;{account_id()})(A;OICI;FA;;;{_SYSTEM})"
            wanted = security.ConvertStringSecurityDescriptorToSecurityDescriptor(text, 1)
            parts = (
                security.DACL_SECURITY_INFORMATION | security.PROTECTED_DACL_SECURITY_INFORMATION
            )
            entries, kind = wanted.GetSecurityDescriptorDacl(), security.SE_FILE_OBJECT
            security.SetNamedSecurityInfo(str(path), kind, parts, None, None, entries, None)
            return True
    return False


def others_may_write(path: Path) -> bool:
    return False  # A mode says nothing here, and what the folder holds is checked at each start.


def closed_to_others(path: Path) -> Path | None:
    return None  # This and the next two serve the system install.


def share_new_files() -> None:
    pass


def share(path: Path) -> None:
    pass


def _is_own(owner: Account) -> bool:
    return owner in (account_id(), _ADMINISTRATORS)  # The group owns what an elevated shell makes.


def _security(path: Path) -> tuple[Account, set[Account]]:
    """Return a file's owner, and everyone who is allowed anything."""
    with os_errors(path):
        found = security.GetFileSecurity(str(path), _OWNER_AND_LIST)
        owner = _text(found.GetSecurityDescriptorOwner())
        if (listed := found.GetSecurityDescriptorDacl()) is None:
            return owner, {"everyone"}
        entries = map(listed.GetAce, range(listed.GetAceCount()))
        denial = security.ACCESS_DENIED_ACE_TYPE
        return owner, {_text(entry[-1]) for entry in entries if entry[0][0] != denial}


def _text(identifier: Any) -> Account:
    return str(security.ConvertSidToStringSid(identifier)) if identifier else ""
