"""Gives a program what a command would print: as log records, calls and worded errors."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from veizik.site import Site
from veizik.site.advice import word
from veizik_base.errors import MachineError, VeizikError
from veizik_base.pace import FIND_LIMITS
from veizik_base.report import OnProgress, Reporter, progress_to

LOG = logging.getLogger("veizik.api")
LOG.addHandler(logging.NullHandler())  # With no handler at all, Python prints warnings.


class LoggingReporter(Reporter):
    def __init__(
        self,
        site: Site,
        on_progress: OnProgress | None = None,
        log: Callable[[int, str], None] = LOG.log,
    ) -> None:
        self._site, self._on_progress, self._log = site, on_progress, log

    def note(self, message: str) -> None:
        self._log(logging.INFO, word(self._site, message))

    def warn(self, message: str) -> None:
        self._log(logging.WARNING, word(self._site, message))

    def task(
        self, label: str, total: int | None = None, unit: str = "bytes"
    ) -> AbstractContextManager[Callable[[int], None]]:
        if self._on_progress is None:
            return super().task(label, total, unit)
        return progress_to(self._on_progress, label, total)


@contextmanager
def documented_errors(site: Site, action: str) -> Iterator[None]:
    """Word an error's hint for the site, and turn an OSError into a MachineError.

    Downloads in the block keep to the site's limits.
    """
    limits = FIND_LIMITS.set(lambda: site.config.download_limits)
    try:
        yield
    except VeizikError as error:
        error.hint = word(site, error.hint)
        raise
    except OSError as cause:
        raise MachineError(f"Could not {action}: {cause}.", "Run `veizik doctor`.") from cause
    finally:
        FIND_LIMITS.reset(limits)
