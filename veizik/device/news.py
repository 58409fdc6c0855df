"""Delete this once serve/supervisor.py and tests/embed import `guard.withdrawals`."""

from veizik.device.update_check import Due, Latest
from veizik.guard.withdrawals import require_not_withdrawn
from veizik.site.home import Home
from veizik_base.errors import UnavailableError
from veizik_installer.slots import Withdrawals
from veizik_installer.store import Installed
from veizik_manifests.catalogue import Model

__all__ = ["Due", "Latest", "Withdrawals", "withdrawn"]


def withdrawn(home: Home, running: Installed, model: Model) -> UnavailableError | None:
    try:
        require_not_withdrawn(home, running, model.key, model.version)
    except UnavailableError as error:
        return error
    return None
