"""Takes a request through the guard, and between its checks does what the guard may not do.

That is to enrol, renew the lease and convert the weights, and to tell the user and syslog.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from veizik.device.lease import obtain_lease
from veizik.device.update_check import UpdateCheck
from veizik.guard.verify import (
    ModelRequest,
    Selection,
    VerifiedModel,
    require_licensed,
    select,
    verify,
)
from veizik.guard.withdrawals import require_not_withdrawn
from veizik.library.prepare import prepare_weights
from veizik.site import Site, path_from_environment
from veizik_base.errors import VeizikError
from veizik_base.files import user_path
from veizik_base.report import SILENT, Reporter


def verified_model(site: Site, request: ModelRequest, reporter: Reporter = SILENT) -> VerifiedModel:
    """Prepare a start and verify it. `guard.verify` lists the checks and their errors."""
    given = user_path(request.weights) if request.weights else path_from_environment("VZ_WEIGHTS")
    with _logging_refusal(site, request.name):
        selection = select(site, replace(request, weights=given), reporter)
        _prepare_lease(selection, reporter)
        if given and not request.weights:
            reporter.note(f"Taking the weights from VZ_WEIGHTS: {given}")
        prepare_weights(selection.engine, selection.files, reporter)
        verified = verify(selection)
    if site.policy.syslog:
        from veizik_base.platform.syslog import log_start

        key, version = verified.model.key, verified.engine.installed.pack.version
        log_start(allowed=True, model=key, sha256=verified.weights.sha256, engine=version)
    return verified


def licensed_model(site: Site, request: ModelRequest, reporter: Reporter = SILENT) -> Selection:
    """Run every check but that of the weights, for a model that a server has already verified."""
    with _logging_refusal(site, request.name):
        selection = select(site, request, reporter)
        _prepare_lease(selection, reporter)
        require_licensed(selection)
    return selection


def _prepare_lease(selection: Selection, reporter: Reporter) -> None:
    site, installed, model = selection.site, selection.engine.installed, selection.model
    if model.private and (hidden := {*selection.files.store.imports()} & {*model.names}):
        reporter.note(
            f"{min(hidden)} now means the vendor's private model. "
            "To use the weights that you imported under that name, import them under another."
        )
    # This comes first, so that a device whose model is withdrawn still checks for updates.
    obtain_lease(site, installed, selection.licensed_as, reporter)
    require_not_withdrawn(site, installed, *model.versions)
    UpdateCheck(site, installed.root_sha256).mention_updates(installed, reporter)
    selection.stopwatch.lap("check_lease")


@contextmanager
def _logging_refusal(site: Site, name: str) -> Iterator[None]:
    wanted = site.policy.syslog
    try:
        yield
    except VeizikError as error:
        if wanted:
            from veizik_base.platform.syslog import log_start

            log_start(allowed=False, model=name, reason=error.message)
        raise
