"""Records what the running engine can do, and checks a request against its limits."""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from veizik.embed.embedder import Embedder
from veizik.engine.progress import Progress
from veizik.engine.protocol import Json, encode, prompt_text
from veizik.engine.server import Server
from veizik.guard.weights import Weights
from veizik.model.kinds import CHAT
from veizik.model.model import Model
from veizik.model.settings import ModelSettings
from veizik.prompt.control_tokens import CALL_TAGS, THINK_TAGS, escaper
from veizik.prompt.normalise import normalise
from veizik.prompt.sampling import PromptBias
from veizik.prompt.thinking import thinks_by_default
from veizik.prompt.turns import TemplateRules
from veizik.serve import upstream
from veizik.serve.errors import ApiError, invalid
from veizik.serve.prompt_caches import PromptCaches
from veizik_base.errors import MachineError

COUNT_CHAT = "/v1/chat/completions/input_tokens"
CALL_TAG = CALL_TAGS[0]
# Text beyond both of these is refused uncounted, since counting it would take seconds.
_MAX_BYTES_PER_TOKEN, _ALWAYS_COUNTED_BYTES = 32, 1 << 18
_MAX_COUNTS = 1024
# Even a request for a count has a limit, since tokenising takes many times the text's memory.
_MAX_COUNTED_BYTES = 8_000_000
# A token is at least one byte. Twice that allows for what a template adds to each message.
_MAX_TOKENS_PER_BYTE = 2
_KEEP_ALIVE_SECONDS = 5  # while a prompt is read
_LONG_PROMPT_BYTES = 2048


@dataclass
class Trace:
    """What the log says of one request: its model, and the latest answer that it began."""

    model: str = ""
    progress: Progress = field(default_factory=lambda: Progress("loading"))


class TokenCountCache:
    """Remembers the token counts of recent conversations, so that few requests need counting.

    Counting costs the engine as much as reading a cached prompt does, and most requests are an
    earlier request with a little more at its end. A caller finds only the counts that it left.
    """

    def __init__(self, template_tokens: int) -> None:
        """`template_tokens` is the length of the shortest conversation that has a tool."""
        self._template_tokens = template_tokens
        self._known: dict[bytes, int] = {}

    def upper_bound(self, caller: str, parts: Sequence[bytes]) -> tuple[int, bytes]:
        """Return the most tokens that `parts` can take, and the key to pass to `remember`."""
        tokens, digest = self._template_tokens, hashlib.sha256(encode(caller))
        for part in parts:
            digest.update(part)
            tokens = self._known.get(digest.digest(), tokens + _MAX_TOKENS_PER_BYTE * len(part))
        return tokens, digest.digest()

    def remember(self, key: bytes, tokens: int) -> None:
        self._known.pop(key, None)
        self._known[key] = tokens
        if len(self._known) > _MAX_COUNTS:
            del self._known[next(iter(self._known))]


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    socket: Path
    weights: Weights
    model: Model
    fingerprint: str
    context: int
    stops_at_context: bool  # False if the engine rounded its own limit up
    token_counts: TokenCountCache
    vocabulary: int
    prompt_bias: PromptBias
    vision: bool
    thinks: bool | None  # its default; None if thinking can't be switched
    tools: Literal["xml", "native", "none"]  # how the template writes calls; Qwen's is XML
    rules: TemplateRules
    call_token: int | None
    normalise: Callable[[str], str]
    escape: Callable[[str], str]  # for a client's text; it normalises too
    escape_generated: Callable[[str], str]  # for the model's text, when it is sent back
    max_thinking: int | None = None  # the server's --reasoning-budget
    settings: ModelSettings = field(default_factory=ModelSettings)  # of the name that was used
    limit_is_ceiling: bool = False  # whether a max_tokens past the context is lowered, not refused
    embedder: Embedder | None = None  # for an embedding model or a reranker
    caches: PromptCaches | None  # for a chat model
    caller: str = ""  # whose request this is
    trace: Trace = field(default_factory=Trace)
    counting: asyncio.Lock = field(default_factory=asyncio.Lock)  # for a very long text

    @classmethod
    def inspect(cls, server: Server, caches: PromptCaches | None) -> EngineInfo:
        verified, context = server.verified, server.load_options.context
        properties = server.call("/props")
        own_limit = properties["default_generation_settings"]["n_ctx"]
        if own_limit < context:
            raise MachineError(
                f"The engine holds only {own_limit:,} tokens a request with this model.",
                f"Give --context {own_limit}.",
            )
        chats = verified.model.kind == CHAT
        template = properties["chat_template"] if chats else ""
        native = chats and properties["chat_template_caps"].get("supports_tools")
        xml = CALL_TAG in template and "<function=" in template
        tag = server.call("/tokenize", {"content": CALL_TAG})["tokens"]
        shortest: dict[str, Any] = {"messages": [{"role": "user", "content": "a"}]}
        if xml or native:
            shortest["tools"] = [{"type": "function", "function": {"name": "a", "parameters": {}}}]
        return cls(
            socket=server.socket,
            weights=verified.weights,
            caches=caches,
            model=verified.model,
            fingerprint=f"fp_{verified.engine.sha256[:8]}{verified.weights.sha256[:8]}",
            context=context,
            stops_at_context=own_limit == context,
            token_counts=TokenCountCache(
                server.call(COUNT_CHAT, shortest)["input_tokens"] if chats else 0
            ),
            vocabulary=server.call("/v1/models")["data"][0]["meta"]["n_vocab"],
            prompt_bias=PromptBias.from_properties(properties),
            vision=verified.weights.projector is not None,
            thinks=thinks_by_default(verified.model, server.call) if chats else None,
            tools="xml" if xml else "native" if native else "none",
            rules=TemplateRules.probe(properties, server.call) if chats else TemplateRules(),
            call_token=tag[0] if len(tag) == 1 else None,
            normalise=partial(normalise, verified.weights.header),
            escape=escaper(verified.weights.header),
            escape_generated=escaper(verified.weights.header, *THINK_TAGS, *CALL_TAGS),
            embedder=None if chats else Embedder(server),
        )

    async def post(
        self, path: str, body: object, handler: upstream.EventHandler | None = None
    ) -> Any:
        """Do as `upstream.post` does. Every request on a client's behalf passes through here."""
        return await upstream.post(self.socket, path, body, handler, self.weights.is_settled)

    async def generate(
        self, path: str, body: Json, handler: upstream.EventHandler | None = None
    ) -> Any:
        """Post a request that takes a slot, and so meets the prompt cache."""
        assert self.caches
        progress = self.trace.progress = Progress()
        quiet_since = time.monotonic()

        def follow(event: Json) -> bool:
            nonlocal quiet_since
            assert handler
            progress.update(event)
            if not _is_only_progress(event):
                return handler(event)
            if time.monotonic() - quiet_since < _KEEP_ALIVE_SECONDS:
                return False
            quiet_since = time.monotonic()
            return handler({})

        async with self.caches.slot_for(self.caller, prompt_text(body), progress) as slot:
            if handler:
                return await self.post(
                    path, body | {"id_slot": slot, "return_progress": True}, follow
                )
            progress.phase = "writing"
            progress.update(whole := await self.post(path, body | {"id_slot": slot}))
            return whole

    @staticmethod
    def is_long(body: Json) -> bool:
        """Return whether to stream the answer in any case, since only a stream shows progress."""
        return len(prompt_text(body)) > _LONG_PROMPT_BYTES

    async def count(self, body: Json, size: int) -> int:
        """Return the tokens in a chat prompt of `size` bytes. Long ones are counted in turn."""
        if size > _MAX_COUNTED_BYTES:
            most = (
                f"at most {_MAX_COUNTED_BYTES:,} bytes of text can be counted. Count it in parts."
            )
            raise invalid("messages", most)
        async with self.counting if size > _ALWAYS_COUNTED_BYTES else nullcontext():
            return int((await self.post(COUNT_CHAT, body))["input_tokens"])

    def surely_fits(self, upper_bound: int, limit: int | None) -> bool:
        """Return True if a prompt of at most `upper_bound` tokens fits, so needs no counting."""
        if limit is None and not self.stops_at_context:
            return False
        return upper_bound + (limit or 1) <= self.context

    def check_size(self, param: str, size: int) -> None:
        if size > max(_ALWAYS_COUNTED_BYTES, _MAX_BYTES_PER_TOKEN * self.context):
            raise self.too_long(param, f"this one has {size:,} bytes of text, which is far more")

    def output_limit(self, param: str, prompt: int, limit: int | None) -> int:
        """Return how many tokens may follow the prompt. Raise a 400 if the request is too long."""
        if self.limit_is_ceiling and limit is not None and prompt + limit > self.context:
            limit = None
        if limit is None and prompt >= self.context:
            raise self.too_long(param, f"this one has {prompt} in the prompt alone")
        if limit is not None and prompt + limit > self.context:
            parts = f"{prompt} in the prompt and {limit} for max_tokens"
            raise self.too_long(param, f"this one asks for {prompt + limit} ({parts})")
        return limit or self.context - prompt

    def too_long(self, param: str, finding: str) -> ApiError:
        # Agents look for OpenAI's opening words, and shorten their conversation on seeing them.
        return ApiError(
            400,
            "context_length_exceeded",
            f"This model's maximum context length is {self.context} tokens a request, and "
            f"{finding}. Shorten it, or start `veizik serve` with a larger --context "
            "(or --context auto).",
            param,
        )


def _is_only_progress(event: Json) -> bool:
    """The echo of a message that is continued comes with the first report of progress."""
    if "prompt_progress" not in event:
        return False
    delta = event["choices"][0]["delta"] if "choices" in event else {}
    return not any(map(delta.get, ("content", "reasoning_content", "tool_calls")))
