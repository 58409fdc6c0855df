"""Makes the files that a mode lacks, before the guard checks them. Every start imports this."""

from veizik.guard.engine import CheckedEngine
from veizik.guard.refusals import UnknownWeightsError
from veizik.guard.weights import WeightsCheck
from veizik.model.choice import Choice
from veizik.model.gguf_header import read_header
from veizik.model.model import CHECKPOINT
from veizik_base.hints import Hint, InstallCommand
from veizik_base.report import Reporter


def prepare_weights(engine: CheckedEngine, check: WeightsCheck, reporter: Reporter) -> None:
    """Convert the model and its projector if need be. An account converts no shared model."""
    choices, key = _choices(check), check.model.key
    for role, choice in choices.items():
        if choice.convert_to and not check.store.is_shared(key):
            from veizik.library.derive import derive

            held = check.hold(choice.original)
            if choice.original.type != CHECKPOINT:
                check.header(choice.original, held)  # The quantiser too follows a split.
            derive(engine, check, choice.original, held, role, choice.convert_to, reporter)
    if not (choice := choices["model"]).exact:
        mode = check.mode
        pull = Hint(" ", InstallCommand(f"pull {key} --mode {mode.name}"), " gets its own.")
        reporter.note(
            Hint(
                f"Mode {mode.name} has no {mode.types[0]} weights here, so it runs its settings "
                f"on the {choice.variant.type} weights.",
                pull if choice.original.snapshot and not check.model.imported else "",
            )
        )


def _choices(check: WeightsCheck) -> dict[str, Choice]:
    """Say so if unknown weights can't even be read, since importing them would not help."""
    try:
        return check.choices()
    except UnknownWeightsError as unknown:
        if unknown.path and unknown.path.is_dir():
            from veizik.library.convert.checkpoint import open_checkpoint

            open_checkpoint(unknown.path)
        elif unknown.path:
            read_header(unknown.path)
        raise
