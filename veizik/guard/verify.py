"""The checks of a start. Only `verify` makes a `VerifiedModel`, and only that starts an engine.

A start calls `select`, then prepares what is missing, such as a new lease, and then calls `verify`.
`verify` reads the lease and chooses the weights afresh. A file that the preparation had hashed is
hashed again only if its size, times or inode have changed.
"""

from collections.abc import Callable
from dataclasses import InitVar, dataclass
from functools import lru_cache
from pathlib import Path

from msgspec import Struct, structs

from veizik.guard.engine import CheckedEngine, check_engine, require_runnable
from veizik.guard.lease import lease_records, require_cover
from veizik.guard.permission import licensed_as, require_allowed
from veizik.guard.weights import Vision, Weights, WeightsCheck
from veizik.guard.withdrawals import require_not_withdrawn
from veizik.model.kinds import CHAT, require_kind, with_pooling
from veizik.model.lookup import KnownModels
from veizik.model.model import Model
from veizik.model.modes import Mode, find_mode, mode_for
from veizik.model.settings import ModelSettings, settings_for
from veizik.site import Site
from veizik.site.config import Config
from veizik_base.report import Reporter
from veizik_base.times import Stopwatch

_PROOF = object()


class ModelRequest(Struct, frozen=True):
    """What a command asks to start."""

    name: str
    weights: Path | None = None  # where to look for the files, in place of their recorded paths
    mode: str | None = None
    vision: Vision = "no"
    kind: str | None = CHAT  # None takes any kind
    use_settings: bool = False  # whether config.toml's model settings count; aliases always do
    check_options: Callable[[Model], None] | None = None  # raises if an option does not apply


@dataclass(frozen=True, kw_only=True)
class Selection:
    """A model that a checked engine offers and the policy allows. That can't start an engine."""

    site: Site
    config: Config
    engine: CheckedEngine
    model: Model
    licensed_as: tuple[str, ...]
    mode: Mode
    mode_named: bool  # by the caller or by config.toml
    settings: ModelSettings
    files: WeightsCheck
    stopwatch: Stopwatch
    proof: InitVar[object]

    def __post_init__(self, proof: object) -> None:
        if proof is not _PROOF:
            raise TypeError(f"Only the guard makes a {type(self).__name__}.")


@dataclass(frozen=True, kw_only=True)
class VerifiedModel(Selection):
    """A model whose engine, licence and weights have just been checked."""

    weights: Weights


def select(site: Site, request: ModelRequest, reporter: Reporter) -> Selection:
    """Run the first checks in this order, and raise the error of the first that fails.

    1. The policy, the mode and config.toml are valid (UsageError).
    2. An engine is installed and not withdrawn (UnavailableError).
    3. Every file of the engine is as it was signed (IntegrityError).
    4. The model exists and suits the request (UsageError), and its catalogue is as it was signed
       (IntegrityError). It is not withdrawn, and the engine is new enough (UnavailableError).
    5. The policy allows the engine and the model (NotAllowedError).
    """
    stopwatch, policy = Stopwatch(), site.policy
    mode = None if request.mode is None else find_mode(request.mode)
    config = site.config

    engine = check_engine(site)
    stopwatch.lap("check_engine")

    known = KnownModels(engine.catalogue, site)
    if request.use_settings:
        for warning in known.names.idle_tables(config):
            _warn_once(reporter, warning)
    model, alias = known.find(request.name), config.alias(request.name)
    if not request.use_settings and alias != model.key and len(config.models.get(alias, ())) > 1:
        reporter.note(
            f"{alias} means {model.key}. Its settings apply only to chat, serve and embed."
        )
    if request.kind:
        require_kind(model.key, model.kind, request.kind)
    if request.check_options:
        request.check_options(model)
    require_runnable(engine.installed, model)
    policy.require_engine(engine.installed)
    require_allowed(model, engine.catalogue, known.store)

    settings = settings_for(config if request.use_settings else Config(), request.name, model)
    mode = mode or (find_mode(settings.mode) if settings.mode else None)
    digests = known.store.digest_cache(reporter, quick=config.weights_check == "quick")
    return Selection(
        site=site,
        config=config,
        engine=engine,
        model=model,
        licensed_as=licensed_as(model, engine.catalogue),
        mode=mode_for(mode, model.kind),
        mode_named=mode is not None,
        settings=settings,
        files=WeightsCheck(known, digests, model, mode, request.weights, request.vision),
        stopwatch=stopwatch,
        proof=_PROOF,
    )


def require_licensed(selection: Selection) -> None:
    """Run the next checks, which are enough for a model that a server has already verified.

    6. This device has a lease (NotActivatedError) that covers the model (NotAllowedError).
    7. No update check has found that the engine or the model is withdrawn (UnavailableError).
    """
    site, installed = selection.site, selection.engine.installed
    standing = lease_records(site, installed).standing(remember=False)
    require_cover(standing, selection.licensed_as)
    require_not_withdrawn(site, installed, *selection.model.versions)


def verify(selection: Selection) -> VerifiedModel:
    """Run the checks of `require_licensed`, and then the last.

    8. The weights are there (InputError), and every byte matches its digest (IntegrityError).
    """
    require_licensed(selection)
    weights = selection.files.verify()
    header = with_pooling(weights.header, selection.model.settings.get("pooling"))
    weights = structs.replace(weights, header=header)
    selection.stopwatch.lap("check_weights")
    return VerifiedModel(**vars(selection), weights=weights, proof=_PROOF)


@lru_cache
def _warn_once(reporter: Reporter, warning: str) -> None:
    """A chat selects its model twice when it finds no server to borrow from."""
    reporter.warn(warning)
