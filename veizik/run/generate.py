"""The two ways to generate: one streamed request, or fixed segments that can be resumed."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from veizik.engine.server import Server
from veizik.run.folders import writing
from veizik.run.prompt import Prompt
from veizik.run.saved_run import SavedRun
from veizik.run.settings import RunSettings
from veizik_base.errors import MachineError

_REPLACEMENT = "\ufffd"
_FIELDS = ["content", "tokens", "stop", "stop_type", "tokens_predicted", "timings"]


@dataclass
class Totals:
    """The engine's own counts and timings, summed over this process's requests."""

    tokens: int = 0
    finish: str = ""
    read_tokens: int = 0
    read_seconds: float = 0
    decoded_tokens: int = 0
    decode_seconds: float = 0

    def add(self, answer: dict[str, Any], *, continued: bool = False) -> None:
        timings = answer["timings"]
        self.read_tokens += timings["prompt_n"]
        self.read_seconds += timings["prompt_ms"] / 1000
        # A request's first token comes from reading its prompt, not from decoding.
        self.decoded_tokens += timings["predicted_n"] - 1
        self.decode_seconds += timings["predicted_ms"] / 1000
        if continued and timings["prompt_n"] == 1:  # Reading one token is a step of decoding.
            self.decoded_tokens += 1
            self.decode_seconds += timings["prompt_ms"] / 1000


def generate_streamed(
    server: Server, prompt: Prompt, settings: RunSettings, write: Callable[[str], None]
) -> Totals:
    totals = Totals()
    request = _request(settings, prompt.value, settings.tokens or 0, position=0)
    for event in server.stream("/completion", request):
        write(event["content"])
        if event["stop"]:
            totals.add(event)
            ended = event["stop_type"] == "eos"
            totals.tokens = event["tokens_predicted"] - ended
            totals.finish = "stop" if ended else "length"
    return totals


def generate_in_segments(
    server: Server, prompt: Prompt, saved: SavedRun, run: Path, write: Callable[[str], None]
) -> Totals:
    """Generate and save one segment at a time. None is streamed, since that loses token ids."""
    settings, totals = saved.settings, Totals()
    assert settings.tokens and settings.checkpoint_every
    decoder = _Decoder(server)
    if saved.tokens:
        write(decoder.add(saved.tokens))
    if saved.state_blake3:
        server.restore_state(saved.state_path(run))
    while not saved.finish:
        done = len(saved.tokens)
        count = min(settings.checkpoint_every, settings.tokens - done)
        request = _request(settings, [*prompt.value, *saved.tokens], count, position=done)
        answer = server.call("/completion", request | {"return_tokens": True})
        totals.add(answer, continued=done > 0)
        ended = answer["stop_type"] == "eos"
        new = answer["tokens"][: -1 if ended else None]
        finish = "stop" if ended else "length" if done + len(new) >= settings.tokens else ""
        saved = replace(saved, tokens=(*saved.tokens, *new), finish=finish, state_blake3="")
        if not finish:
            _save_state(server, saved.state_path(run))
            saved = saved.with_state(run)
        saved.save(run)
        write(decoder.add(new))
    write(decoder.flush())
    totals.tokens, totals.finish = len(saved.tokens), saved.finish
    return totals


def _save_state(server: Server, state: Path) -> None:
    """Have the engine write its state. If that fails, remove the part that it wrote."""
    try:
        size = server.save_state(state)
        # The engine does not notice an error in writing the last bytes.
        if state.stat().st_size < size:
            raise MachineError(f"The engine wrote only a part of {state}.", "Try --resume.")
    except MachineError:
        with writing(state):
            try:
                # The engine does not say why it failed, so the same file is tried from here.
                with state.open("ab") as file:
                    file.write(bytes(1 << 16))
            finally:
                state.unlink(missing_ok=True)
        raise


class _Decoder:
    """Turns tokens into text, holding back a character until all its bytes have come."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._control = server.verified.weights.header.control_tokens
        self._pending: list[int] = []
        self._text, self._returned = "", 0

    def add(self, tokens: Sequence[int]) -> str:
        self._pending += [token for token in tokens if token not in self._control]
        self._text = str(self._server.call("/detokenize", {"tokens": self._pending})["content"])
        whole = self._text.rstrip(_REPLACEMENT)
        new, self._returned = whole[self._returned :], len(whole)
        if whole == self._text:
            self._pending, self._text, self._returned = [], "", 0
        return new

    def flush(self) -> str:
        return self._text[self._returned :]


def _request(settings: RunSettings, prompt: object, count: int, position: int) -> dict[str, Any]:
    request = {
        "prompt": prompt,
        "n_predict": count,
        "ignore_eos": settings.ignore_eos,
        "response_fields": _FIELDS,
    }
    if not settings.uses_sampling:
        return request | {"samplers": ["top_k"], "top_k": 1}
    # The engine's random generator restarts with each request, so each gets its own seed.
    seed = hashlib.sha256(f"{settings.seed} {position}".encode()).digest()
    return request | {
        "samplers": ["top_k", "top_p", "temperature"],
        "top_k": settings.top_k,
        "top_p": settings.top_p,
        "temperature": settings.temperature,
        "seed": int.from_bytes(seed[:4]) >> 1,
    }
