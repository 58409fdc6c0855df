"""One conversation with a running engine."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from veizik.chat.conversation import Conversation, Turn, messages, turns_to_keep
from veizik.chat.engine import Engine
from veizik.chat.options import ChatOptions, thinking_error
from veizik.device.watcher import LeaseWatcher
from veizik.engine.progress import Progress
from veizik.model.context import CHAT_CONTEXT, trained_context
from veizik.model.model import Model
from veizik.model.settings import with_sampling
from veizik.prompt.control_tokens import CALL_TAGS, THINK_TAGS, escaper
from veizik.prompt.sampling import PromptBias, penalises_prompt, sampling_settings
from veizik.prompt.stops import StopFinder
from veizik.prompt.thinking import thinking_budget, thinking_fields, thinks_by_default
from veizik.site import Site
from veizik_base.errors import InputError, MachineError, UsageError, VeizikError
from veizik_base.hints import InstallCommand, run
from veizik_base.report import Reporter

if TYPE_CHECKING:
    from veizik.prompt.images import Picture

_SHORTEST_ANSWER = 16


class Stats(Progress):
    """The engine's own counts for one answer."""

    first_token_seconds: float = 0

    @property
    def context_tokens(self) -> int:
        return self.reused_tokens + self.read_tokens + self.written_tokens


class Listener(Protocol):
    def reading(self, progress: Progress) -> None: ...
    def thinking(self, text: str) -> None: ...
    def answer(self, text: str) -> None: ...


class Chat:
    """A conversation and its engine. Creating one runs the guard and starts the engine."""

    def __init__(
        self, site: Site, model: str, options: ChatOptions, start: Conversation, reporter: Reporter
    ) -> None:
        self._site, self._reporter = site, reporter
        self.name, self.options = model, options  # The name may be an alias.
        self.conversation = start
        self.attached: list[Picture] = []  # for the next question
        self.stats: Stats | None = None
        self.thinking: bool | None = None
        self._unanswered: Turn | None = None
        self._prefilling = ExitStack()
        self.engine = Engine(site, model, options, reporter)
        # A warning waits for the next question, so that it can't break into a line or an answer.
        self._warnings: deque[str] = deque(maxlen=1)
        licensed = self.engine.licensed
        self._lease = LeaseWatcher(
            site, licensed.engine.installed, licensed.licensed_as, self._warnings.append
        )
        try:
            threading.Thread(target=self._lease.watch, daemon=True).start()
            self._find_thinking()
            if options.thinking is not None:
                self.think(options.thinking)
        except BaseException:
            self.close()
            raise
        self.switch_to(start)

    @property
    def model(self) -> Model:
        return self.engine.licensed.model

    @property
    def context(self) -> int:
        return self.engine.loaded.context

    @property
    def vision(self) -> bool:
        return self.engine.loaded.vision

    @property
    def default_system(self) -> str:
        """The system message of the model's settings."""
        return self.engine.licensed.settings.system

    @property
    def max_tokens(self) -> int | None:
        return self.options.max_tokens or self.engine.licensed.settings.max_tokens

    def sampling(self, *, prose: bool = True) -> dict[str, Any]:
        chosen = {**self.options.sampling, "seed": self.options.seed}
        model = with_sampling(self.model, self.engine.licensed.settings)
        return sampling_settings(model, chosen, thinking=bool(self.thinking), prose=prose)

    def timings(self) -> dict[str, float]:
        """Return where the last answer's time went, as --json gives it."""
        names = ("reused_tokens", "read_tokens", "read_rate", "write_rate", "first_token_seconds")
        figures = {name: getattr(self.stats, name) for name in names}
        figures["start_seconds"] = self.engine.start_seconds
        return {name: round(value, 3) for name, value in figures.items()}

    def close(self) -> None:
        self._lease.close()
        self._prefilling.close()
        self.engine.close()

    def switch_to(self, conversation: Conversation) -> None:
        self.conversation, self.attached, self.stats = conversation, [], None
        self._unanswered = None
        if not self.vision and any(turn.pictures for turn in conversation.turns):
            self._reporter.note(f"{self.model.key} can't see this conversation's images.")

    def switch_model(self, name: str) -> None:
        """Go on with another model. If that can't be loaded, the chat stays with the present."""
        conversation, earlier_system = self.conversation, self.default_system
        wanted_thinking, unanswered = self.options.thinking, self._unanswered
        self._restart(None, name, replace(self.options.change("thinking", None), weights=None))
        self._find_thinking()
        if self.thinking is not None and wanted_thinking is not None:
            self.think(wanted_thinking)
        if conversation.system == earlier_system:
            conversation.system = self.default_system
        conversation.forgotten = 0
        self.switch_to(conversation)
        self._unanswered = unanswered

    def settings(self) -> dict[str, Any]:
        return self.sampling() | {"max_tokens": self.max_tokens, "context": self.context}

    def change(self, name: str, value: Any) -> None:
        """Change a setting, or with None restore its default. A context loads the model again."""
        options = self.options.change(name, value)
        if name == "context":
            self._restart(None, options=options)
            self.engine.release()
            self.conversation.forgotten = 0
        self.options = options

    def think(self, wanted: bool) -> None:
        if self.thinking is not None:
            self.thinking, self.options = wanted, self.options.change("thinking", wanted)
        elif wanted:
            raise thinking_error(self.model)

    def attach(self, path: Path) -> Picture:
        key = self.model.key
        if "--image" not in self.model.options:
            raise UsageError("/image does not apply to this model", f"{key} reads text only.")
        if not self.vision:
            raise InputError(
                f"Images need the vision projector of {key}, which is not here.",
                run(
                    InstallCommand(f"pull {key}"),
                    ", or put its mmproj file beside your own weights.",
                ),
            )
        from veizik.engine.launch import DEFAULT_IMAGE_PIXELS
        from veizik.prompt.images import load_picture

        self.attached.append(load_picture(path, DEFAULT_IMAGE_PIXELS))
        return self.attached[-1]

    def grow_context_for(self, question: str) -> None:
        """Restart the engine if the conversation and `question` need a larger context."""
        turns, new = self.conversation.turns, Turn(question)
        longest = trained_context(self.engine.header)
        if self.engine.chosen_context or self.context >= longest:
            return
        least = sum(turn.min_tokens for turn in (*turns, new))
        with self._engine_in_use():
            length = least if least > longest else self._count(turns, new)
        if length > longest and not turns:
            raise UsageError(
                f"That message is longer than this model's most, {longest:,} tokens.",
                "Send less at a time.",
            )
        if length > self.context - self._answer_reserve:
            self._restart(min(length + CHAT_CONTEXT // 2, longest))
            self.engine.release()

    def ask(self, question: str, listener: Listener, schema: dict[str, Any] | None = None) -> str:
        """Stream an answer to `listener`. Return a note on why it was cut short, or "".

        An interrupted answer is kept as far as it got. If none had come, the question is dropped.
        Raise NotActivatedError or NotAllowedError if the lease has stopped holding.
        """
        return self._answer(Turn(question, tuple(self.attached)), listener, schema)

    def retry(self, listener: Listener) -> str:
        """Ask the last question again, like `ask`. Its old answer stays unless a new one comes."""
        conversation, attached = self.conversation, self.attached
        turns = conversation.turns
        if not (turns or self._unanswered):
            raise UsageError("There is no question to ask again.", "Type a message first.")
        old = self._unanswered or turns.pop()
        replacing, count = self._unanswered is None, len(turns)
        conversation.forgotten = min(conversation.forgotten, count)
        try:
            return self._answer(Turn(old.question, old.pictures), listener, None)
        finally:
            if replacing:
                self.attached, self._unanswered = attached, None
                turns += [old] if len(turns) == count else []

    def _answer(self, new: Turn, listener: Listener, schema: dict[str, Any] | None) -> str:
        self._unanswered = new
        with self._engine_in_use():
            self._lease.require_running(self.model)
            if self._warnings:
                self._reporter.warn(self._warnings.pop())
            began = time.perf_counter()
            try:
                request = self._request_to_answer(new, schema)
            except MachineError:
                self.engine.require_unchanged()  # A server ends an engine whose weights changed.
                raise
            return self._stream(new, request, listener, began)

    def _request_to_answer(self, new: Turn, schema: dict[str, Any] | None) -> dict[str, Any]:
        room = self._make_room(new)
        request = self._request(self.conversation.remembered, new) | self.sampling(prose=not schema)
        if schema:
            request["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
            # Inside a string, this token would make the engine read the rest as a tool call.
            call = self.engine.client.call("/tokenize", {"content": CALL_TAGS[0]})["tokens"]
            request["logit_bias"] = {str(call[0]): False} if len(call) == 1 else {}
        if penalises_prompt(request):
            request |= self._spare_prompt(request)
        request["max_tokens"] = min(room, self.max_tokens or room)
        if self.thinking:
            request["reasoning_budget_tokens"] = thinking_budget(request["max_tokens"])
        return request

    def _stream(self, new: Turn, request: dict[str, Any], listener: Listener, began: float) -> str:
        thinking: list[str] = []
        answer: list[str] = []
        finish, stats = "", Stats()
        # The engine would match a stop string in the thinking too. JSON is never cut.
        stops = StopFinder(
            () if "response_format" in request else self.engine.licensed.settings.stop
        )

        def write(text: str) -> None:
            if text:
                answer.append(text)
                listener.answer(text)

        try:
            with closing(self.engine.answer(request, stats)) as events:
                for event in events:
                    if "prompt_progress" in event:
                        listener.reading(stats)
                        continue
                    if self.stats is not stats:
                        self.stats, stats.first_token_seconds = stats, time.perf_counter() - began
                    for choice in event["choices"]:
                        finish = choice["finish_reason"] or finish
                        if text := choice["delta"].get("reasoning_content"):
                            thinking.append(text)
                            listener.thinking(text)
                        write(stops.feed(choice["delta"].get("content") or ""))
                    if stops.found:
                        finish = "stop"
                        break
            write(stops.flush())
        finally:
            self.engine.require_unchanged()  # Otherwise not even part of the answer is kept.
            if answer or finish:
                turn = replace(new, thinking="".join(thinking), answer="".join(answer))
                self.conversation.turns.append(turn)
                self.attached, self._unanswered = [], None
        return self._cut_short_note() if finish == "length" else ""

    def prefill(self) -> None:
        """Have the engine read the last answer while the user does, and return at once.

        Qwen's template writes a past answer without its thinking, so the engine must read it again.
        A placeholder question makes it keep a snapshot at the point where the real one will go.
        """
        if not self.engine.own:
            return  # It would take a slot that this chat no longer holds.
        self.engine.save_prompt(soon=True)
        request = self._request(self.conversation.remembered, Turn("?"))
        request |= {"max_tokens": 1}
        with suppress(VeizikError):  # The next question deals with a full context or the like.
            events = self.engine.answer(request, Progress())
            next(self._prefilling.enter_context(closing(events)), None)

    def _spare_prompt(self, request: dict[str, Any]) -> dict[str, Any]:
        """Return a logit_bias that keeps the presence penalty off the conversation so far."""
        call = self.engine.client.call
        bias = PromptBias.from_properties(call("/props"))
        text = bias.tokenize_request(call("/apply-template", request)["prompt"])
        return bias.fields(request, call("/tokenize", text)["tokens"])

    def _cut_short_note(self) -> str:
        if self.stats and self.stats.written_tokens == self.max_tokens:
            limit = "--max-tokens" if self.options.max_tokens else "the model's max_tokens setting"
            return f"The answer was stopped by {limit}."
        return f"The answer was stopped by the end of the context. {self._context_hint()}".strip()

    def _context_hint(self) -> str:
        longest = trained_context(self.engine.header)
        return f"--context allows up to {longest}." if self.context < longest else ""

    @property
    def _answer_reserve(self) -> int:
        """The number of tokens to keep free for an answer."""
        return min(self.context // 4, self.max_tokens or CHAT_CONTEXT // 4)

    def _make_room(self, new: Turn) -> int:
        """Forget old turns if need be, and return the tokens that are left for the answer."""
        conversation, context, turns = self.conversation, self.context, self.conversation.remembered

        @cache
        def length(kept: int) -> int:
            return self._count(turns[len(turns) - kept :], new)

        far_too_long = new.min_tokens > context
        if far_too_long or length(0) > context - min(_SHORTEST_ANSWER, self._answer_reserve):
            self.attached = []  # Or they would stop every later question too.
            size = f"{len(new.question):,} characters" if far_too_long else f"{length(0):,} tokens"
            extras = " with its images" if new.pictures else ""
            extras += ", counting the system message" if conversation.system else ""
            raise UsageError(
                f"That message is {size}{extras}: too long for a context of {context:,} tokens.",
                f"Send less at a time. {self._context_hint()}".strip(),
            )
        kept = turns_to_keep(turns, length, context, self._answer_reserve)
        if gone := len(turns) - kept:
            conversation.forgotten += gone
            which = f"{gone} oldest turns" if gone > 1 else "oldest turn"
            self._reporter.note(
                f"The context of {context:,} tokens is full, so the model forgets the {which}."
            )
        return context - length(kept)

    def _count(self, earlier: Sequence[Turn], new: Turn) -> int:
        request = self._request(earlier, new)
        return int(
            self.engine.client.call("/v1/chat/completions/input_tokens", request)["input_tokens"]
        )

    def _request(self, earlier: Sequence[Turn], new: Turn) -> dict[str, Any]:
        # Thinking is kept apart from the answer here, so its tags in a message are only text.
        escape = escaper(self.engine.header, *THINK_TAGS)
        shown = messages(self.conversation.system, earlier, new, escape, vision=self.vision)
        start = 1 if self.conversation.system else 0
        examples = self.engine.licensed.settings.messages
        shown[start:start] = [{**it, "content": escape(it["content"])} for it in examples]
        return {"messages": shown, **thinking_fields(self.thinking)}

    def _find_thinking(self) -> None:
        with self._engine_in_use():
            self.thinking = thinks_by_default(self.model, self.engine.client.call)

    @contextmanager
    def _engine_in_use(self) -> Iterator[None]:
        self._prefilling.close()
        if not self.engine.acquire():
            if self.engine.own:
                self._reporter.note("The engine had stopped. Checking and starting it again.")
            self._restart(self.context)
        try:
            yield
        finally:
            self.engine.release()

    def _restart(
        self, needed: int | None, name: str = "", options: ChatOptions | None = None
    ) -> None:
        name, options = name or self.name, options or self.options
        self._prefilling.close()
        self.engine = Engine(self._site, name, options, self._reporter, needed, self.engine)
        self.name, self.options, licensed = name, options, self.engine.licensed
        self._lease.follow(licensed.engine.installed, licensed.licensed_as)
