"""Describes the models on offer as /api/tags, /api/ps and /api/show do."""

import math
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

from veizik.engine.protocol import Json, encode
from veizik.model.context import AGENT_CONTEXT
from veizik.model.gguf_header import Header, join_headers, read_header
from veizik.model.kinds import CHAT
from veizik.model.model import Local
from veizik.model.templates import chosen_template, mentions_tools
from veizik.prompt.infill import infill_layout
from veizik.prompt.thinking import cannot_think
from veizik.serve.pool.library import Library, Offer
from veizik.serve.pool.loader import in_thread
from veizik.serve.pool.pool import Pool
from veizik_base.errors import InputError, VeizikError

_FOR_EVER_SECONDS = 200 * 365 * 86400


async def tags(pool: Pool) -> Json:
    library = await pool.library(at_most_seconds_old=1)
    offers = library.offers.items()
    return {"models": await in_thread(lambda: [_entry(library, *each) for each in offers])}


async def running(pool: Pool) -> Json:
    library, models = await pool.library(), []
    for resident in pool.loader.loaded:
        if offer := library.by_key.get(key := resident.wanted.key):
            placement, left = resident.server.placement, pool.seconds_left(resident)
            state = {
                "size": placement.host_bytes + placement.gpu_bytes,
                "size_vram": placement.gpu_bytes,
                "context_length": resident.engine.context,
                "expires_at": _date(time.time() + min(left, _FOR_EVER_SECONDS)),
            }
            models.append(_entry(library, key, offer) | state)
    return {"models": models}


async def show(pool: Pool, name: str) -> Json:
    offer, library = await pool.find(name), await pool.library()
    entry = await in_thread(lambda: _entry(library, offer.model.key, offer))
    details, settings = entry["details"], offer.settings
    # Applications cut their histories to this, so it is what a request may really use.
    wanted, trained = pool.wanted(offer).context, details["context_length"] or AGENT_CONTEXT
    usual = min(wanted if isinstance(wanted, int) else AGENT_CONTEXT, trained)
    context, family = pool.context_of(offer) or usual, details["family"]
    parameters = [("num_ctx", context), *settings.sampling.items()]
    parameters += [("stop", each) for each in settings.stop]
    return {
        "parameters": "\n".join(f"{name} {encode(value).decode()}" for name, value in parameters),
        # Editors look for the suffix here.
        "template": "{{ .Prompt }}" + "{{ .Suffix }}" * ("insert" in entry["capabilities"]),
        "system": settings.system,
        "license": offer.model.licence,
        "model_info": {
            "general.architecture": family,
            "general.basename": offer.model.name,
            f"{family}.context_length": context,
            f"{family}.embedding_length": details["embedding_length"],
        },
        **{name: entry[name] for name in ("details", "capabilities", "modified_at")},
    }


def _entry(library: Library, name: str, offer: Offer) -> Json:
    model, weights, header, modified = offer.model, offer.files[0], Header({}, {}), 0.0
    with suppress(OSError, InputError):  # A checkpoint is not a GGUF file yet.
        modified = weights.paths[0].stat().st_mtime
        header = _header(tuple(weights.paths), weights.sha256)
    if name == model.key and isinstance(model.source, Local) and ":" in model.origin:
        with suppress(VeizikError):  # An application knows it by the name that it had in Ollama.
            name = model.origin if library.find(model.origin) == offer else name
    name += "" if ":" in name else ":latest"
    count = sum(math.prod(tensor.shape) for tensor in header.tensors.values())
    return {
        "name": name,
        "model": name,
        "modified_at": _date(modified),
        "size": sum(each.size for each in offer.files),
        "digest": weights.sha256,
        "details": {
            "parent_model": model.base.key if model.base else "",
            "format": "gguf",
            "family": (family := header.architecture or model.architecture),
            "families": [family],
            "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M",
            "quantization_level": weights.type.upper(),
            "context_length": header.number("context_length"),
            "embedding_length": header.number("embedding_length"),
        },
        "capabilities": _capabilities(offer, header),
    }


def _capabilities(offer: Offer, header: Header) -> list[str]:
    if (model := offer.model).kind != CHAT:
        return [model.kind]
    template = chosen_template(model) or header.chat_template
    thinks = model.thinking is not None or "enable_thinking" in template
    abilities = {
        "completion": True,
        "tools": mentions_tools(template),
        "insert": infill_layout(header),
        "vision": model.sees,
        "thinking": thinks and not cannot_think(model),
    }
    return [name for name, able in abilities.items() if able]


@lru_cache(256)
def _header(paths: tuple[Path, ...], sha256: str) -> Header:
    """The digest tells a file from one that has replaced it."""
    return join_headers([read_header(path) for path in paths])


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
