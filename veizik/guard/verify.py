"""Checks everything that a model needs before it may run. There is no other way to run one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import InitVar, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from veizik.device.lease import require_lease
from veizik.device.update_check import UpdateCheck
from veizik.guard.engine import CheckedEngine, check_engine, require_runnable
from veizik.guard.withdrawals import require_not_withdrawn
from veizik.library.library import Entry, find_entry
from veizik.library.resolve import Resolver, Vision, Weights
from veizik.library.store import WeightsStore
from veizik.model.catalogue import names_of
from veizik.model.kinds import CHAT, require_kind
from veizik.model.modes import DEFAULT_MODE, Mode, find_mode, mode_for
from veizik.model.settings import ModelSettings, settings_for, with_sampling
from veizik.site.config import Config, load_policy
from veizik.site.home import Home, path_from_environment
from veizik_base.errors import UsageError, VeizikError
from veizik_base.files import user_path
from veizik_base.report import SILENT, Reporter
from veizik_base.times import Stopwatch
from veizik_manifests.catalogue import Model

if TYPE_CHECKING:
    from veizik.site.policy import Policy

_PROOF = object()


@dataclass(frozen=True, kw_only=True)
class LicensedModel:
    """A model whose engine and licence have just been checked. That can't start an engine."""

    home: Home
    config: Config
    engine: CheckedEngine
    entry: Entry
    model: Model
    licensed_as: tuple[str, ...]  # the names to give `require_lease` when asking again
    mode: Mode
    mode_named: bool  # by the caller or by config.toml
    settings: ModelSettings  # from config.toml, if the caller asked for them
    stopwatch: Stopwatch


@dataclass(frozen=True, kw_only=True)
class VerifiedModel(LicensedModel):
    """A model whose engine, licence and weights have just been checked. Only `guard` makes one."""

    weights: Weights
    proof: InitVar[object]

    def __post_init__(self, proof: object) -> None:
        if proof is not _PROOF:
            raise TypeError("Only the guard makes a VerifiedModel.")


def guard(
    home: Home,
    model: str,
    *,
    weights: Path | None = None,
    mode: str | None = None,
    vision: Vision = "no",
    kind: str | None = CHAT,
    use_settings: bool = False,
    check_options: Callable[[Model], None] = lambda model: None,
    reporter: Reporter = SILENT,
) -> VerifiedModel:
    """Run the checks of a start in this order, and raise the error of the first that fails.

    1. The policy, the mode and config.toml are valid (UsageError).
    2. An engine is installed and not withdrawn (UnavailableError).
    3. Every file of the engine and every model's catalogue is as it was signed (IntegrityError).
    4. The model exists, is of `kind` unless that is None, and passes `check_options` (UsageError).
       It is not withdrawn, and this engine is new enough for it (UnavailableError). The machine's
       policy allows the engine and the model (NotAllowedError).
    5. This device has a lease (NotActivatedError) that covers the model (NotAllowedError), and has
       heard of no withdrawal that it could not record with the engine (UnavailableError).
    6. The weights are there (InputError) and match their recorded digest (IntegrityError).

    With `use_settings`, config.toml's aliases count, and so do its mode and sampling for the model.
    """
    policy = load_policy()
    with _reporting_refusal(home, policy, model):
        licensed = _check_licensed(
            home, policy, model, mode, kind, use_settings, check_options, reporter
        )
        checked = _check_weights(licensed, weights, vision, reporter)
    licensed.stopwatch.lap("check_weights")
    if policy and policy.syslog:
        from veizik.site.syslog import log_start

        key, version = licensed.model.key, licensed.engine.installed.pack.version
        log_start(allowed=True, model=key, sha256=checked.model.sha256, engine=version)
    return VerifiedModel(**vars(licensed), weights=checked, proof=_PROOF)


def check_licensed(
    home: Home,
    model: str,
    *,
    mode: str | None = None,
    kind: str | None = CHAT,
    use_settings: bool = False,
    check_options: Callable[[Model], None] = lambda model: None,
    reporter: Reporter = SILENT,
) -> LicensedModel:
    """Run all but the last check of `guard`, for a model that a server's guard has loaded."""
    policy = load_policy()
    with _reporting_refusal(home, policy, model):
        return _check_licensed(
            home, policy, model, mode, kind, use_settings, check_options, reporter
        )


@contextmanager
def _reporting_refusal(home: Home, policy: "Policy | None", model: str) -> Iterator[None]:
    """Log an error if the policy asks for that, and name the administrator's command in it."""
    try:
        yield
    except VeizikError as error:
        if policy and policy.syslog:
            from veizik.site.syslog import log_start

            log_start(allowed=False, model=model, reason=error.message)
        if home.read_only:
            from veizik.site.system import naming_administrator

            error.hint = naming_administrator(error.hint)
        raise


def _check_licensed(
    home: Home,
    policy: "Policy | None",
    model: str,
    mode: str | None,
    kind: str | None,
    use_settings: bool,
    check_options: Callable[[Model], None],
    reporter: Reporter,
) -> LicensedModel:
    stopwatch = Stopwatch()
    chosen_mode = find_mode(DEFAULT_MODE if mode is None else mode)
    config = Config.load(home)

    engine = check_engine(home)
    stopwatch.lap("check_engine")

    store = WeightsStore(home)
    target = config.target(model)
    try:
        entry = find_entry(engine.catalogue, store, target if use_settings else model)
    except UsageError as unknown:
        if target == model:
            raise
        alias = f"config.toml makes {model} an alias of {target}, for chat and serve."
        raise UsageError(f"{unknown.message} {alias}", unknown.hint) from None
    if kind:
        require_kind(entry.model.key, entry.model.kind, kind)
    check_options(entry.model)
    if entry.model.private and (hidden := {*store.imports()} & {*names_of(entry.model)}):
        reporter.note(
            f"{min(hidden)} now means the vendor's private model. "
            "To use the weights that you imported under that name, import them under another."
        )
    require_runnable(engine.installed, entry.model)
    if policy:
        from veizik.library.permission import require_allowed

        policy.require_engine(engine.installed)
        require_allowed(policy, engine.catalogue, entry)
    settings = settings_for(config, model, entry.model) if use_settings else ModelSettings()
    if mode is None and (mode := settings.mode):
        chosen_mode = find_mode(mode)

    licensed_as = entry.licensed_as(engine.catalogue)
    require_lease(home, engine.installed, licensed_as, reporter)
    # It follows the lease, so that a device that can't record a withdrawal still checks again.
    require_not_withdrawn(home, engine.installed, entry.model.key, entry.model.version)
    check, pinned = UpdateCheck(home, engine.installed.root_sha256), bool(policy and policy.version)
    check.mention_updates(engine.installed, reporter, pinned=pinned)
    stopwatch.lap("check_lease")

    return LicensedModel(
        home=home,
        config=config,
        engine=engine,
        entry=entry,
        model=with_sampling(entry.model, settings),
        licensed_as=licensed_as,
        mode=mode_for(chosen_mode, entry.model.kind),
        mode_named=mode is not None,
        settings=settings,
        stopwatch=stopwatch,
    )


def _check_weights(
    licensed: LicensedModel, weights: Path | None, vision: Vision, reporter: Reporter
) -> Weights:
    store, quick = WeightsStore(licensed.home), licensed.config.weights_check == "quick"
    resolver = Resolver(licensed.engine, store, licensed.entry, reporter, quick=quick)
    given = user_path(weights) if weights else path_from_environment("VZ_WEIGHTS")
    if given and not weights:
        reporter.note(f"Taking the weights from VZ_WEIGHTS: {given}")
    return resolver.resolve(
        licensed.mode,
        given,
        mode_named=licensed.mode_named,
        vision=vision if "--image" in licensed.model.options else "no",
    )
