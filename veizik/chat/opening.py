"""Chooses the engine that answers a chat: the running server's if it will do, or else a new one."""

import logging
import os

from veizik.chat.engine import ChatOptions, Engine
from veizik.engine import control
from veizik.guard.verify import check_licensed, guard
from veizik.model.context import require_trained_context
from veizik.site.home import Home
from veizik_base.report import SILENT, Reporter

_LOG = logging.getLogger(__name__)


def open_engine(
    home: Home,
    name: str,
    options: ChatOptions,
    reporter: Reporter,
    needed: int | None = None,
    old: Engine | None = None,
) -> Engine:
    """Run the checks, and return an engine that has been acquired. Raise as `guard` does.

    `needed` is a context to use in place of the default. `old` is closed once the checks pass.
    """
    if shared := _from_server(home, name, options, reporter, needed):
        if old:
            old.close()
        return shared
    # Starting an engine takes imports that a question to the server can do without.
    from veizik.chat.own_engine import OwnEngine

    verified = guard(
        home,
        name,
        weights=options.weights,
        mode=options.mode,
        vision="if-present",
        use_settings=True,
        check_options=options.check_applies,
        reporter=reporter,
    )
    require_trained_context(verified.weights.header, options.context or 0)
    if old:
        old.close()  # Its memory may be needed.
    return OwnEngine(verified, options, needed, reporter)


def _from_server(
    home: Home, name: str, options: ChatOptions, reporter: Reporter, needed: int | None
) -> Engine | None:
    if option := _option_for_own_engine(options):
        _LOG.debug("No server is used: %s needs an engine of its own.", option)
        return None
    if not control.any_server(home):
        _LOG.debug("No server is used: none is running.")
        return None
    from veizik.chat.shared_engine import SharedEngine

    licensed = check_licensed(
        home,
        name,
        mode=options.mode,
        use_settings=True,
        check_options=options.check_applies,
        reporter=reporter,
    )
    engine = SharedEngine(licensed, name, options, needed)
    with (reporter if options.interactive else SILENT).task(f"Loading {licensed.model.name}"):
        if not engine.acquire():
            return None
    if engine.context < (options.context or 0):  # The usual path explains this to the user.
        engine.close()
        return None
    _LOG.debug("The running server answers, with %s tokens of context.", engine.context)
    return engine


def _option_for_own_engine(options: ChatOptions) -> str:
    given = {
        "--weights": options.weights,
        "VZ_WEIGHTS": os.environ.get("VZ_WEIGHTS") or None,
        "--threads": options.threads,
        "--gpu": options.gpu,
        # A server's cache and its other requests change the arithmetic, and so the answers.
        "--seed": options.seed,
    }
    return next((name for name, value in given.items() if value is not None), "")
