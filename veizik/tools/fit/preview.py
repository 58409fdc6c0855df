"""Warns before a download if the model will not fit this machine."""

from veizik.engine.memory.formats import requantise
from veizik.engine.memory.plan import LoadOptions
from veizik.model.context import DEFAULT_CONTEXT
from veizik.model.gguf_header import Header
from veizik.model.modes import Mode
from veizik.site import Site
from veizik.tools.fit.devices import catalogue_and_engine, find_device
from veizik.tools.fit.estimate import Estimate, Scenario
from veizik.tools.fit.model_info import from_header
from veizik_base.errors import MachineError, UsageError
from veizik_base.report import format_size


def why_too_large(site: Site, mode: Mode, name: str, header: Header, projector: int) -> str:
    """Return a warning, or "" if the model fits with the default context."""
    if not any(tensor.size for tensor in header.tensors.values()):  # a checkpoint's
        header = requantise(header, mode.types[0])
    context = min(DEFAULT_CONTEXT, header.number("context_length") or DEFAULT_CONTEXT)
    load = LoadOptions(context, 1, projector_bytes=projector)
    scenario = Scenario(from_header(name, header, projector), mode, load)
    try:
        device = find_device(None, 1, catalogue_and_engine(site)[1], site)
    except (MachineError, UsageError) as cause:  # A faulty or missing GPU must not stop a download.
        return f"It is not known whether {name} will fit. {cause.message}"
    estimate = Estimate(scenario, device)
    if estimate.need.fits or estimate.offloaded:
        return ""
    return (
        f"{name} won't fit here. With {context:,} tokens of context it needs "
        f"{format_size(estimate.need.required)}, and {device.name} has "
        f"{format_size(estimate.available)} free. Press Ctrl-C to choose a smaller one."
    )
