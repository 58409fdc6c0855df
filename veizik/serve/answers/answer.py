"""Generates one chat answer that keeps to tool_choice, the schema and the stop strings.

The engine can't be told which tool to call, allows endless prose before a required call, and
ignores tools when it has a schema. So a first pass runs without those limits. If it breaks one, it
is cancelled, and a second pass continues from its thinking, with the right opening filled in.
"""

import asyncio
import json
import os
from dataclasses import dataclass

from veizik.engine.protocol import Json, encode
from veizik.prompt.stops import StopFinder
from veizik.serve.answers.bodies import parse_json
from veizik.serve.answers.reply import CallPiece, Reply, Usage
from veizik.serve.answers.tools import Tools
from veizik.serve.engine import CALL_TAG, EngineInfo
from veizik.serve.errors import ApiError

_PATH = "/v1/chat/completions"
_FUNCTION_TAG = "<function="
# With tools and a schema, up to this many characters of prose may precede a call. They are dropped.
_MAX_PREAMBLE = 200


@dataclass(frozen=True, kw_only=True)
class AnswerPlan:
    """What all the answers to one chat request have in common."""

    engine: EngineInfo
    body: Json  # the conversation and the sampling settings
    limit: int
    thinking: bool
    tools: Tools
    parses_calls: bool  # The client expects tool_calls, so a call's XML is never sent as text.
    parallel: bool
    schema: Json | None  # what the engine can enforce
    whole_schema: Json | None  # as the client wrote it
    stops: list[str]


class Answer:
    def __init__(self, plan: AnswerPlan, reply: Reply, index: int, seed: Json) -> None:
        self._plan, self._reply, self._index = plan, reply, index
        self._tools = plan.tools
        self._body = plan.body | seed
        self._usage = Usage()
        self._finish = ""
        self._second_body: Json | None = None  # the second pass, once it is known to be needed
        self._in_second_pass = False
        self._thought: list[str] = []
        self._sent: list[str] = []
        self._withheld = ""
        self._kept_tokens = 0  # tokens of the first pass that the second keeps
        self._thinking_tokens = 0
        self._called = False
        # Stop strings are matched here, since the engine would match thinking and calls too.
        self._stops = StopFinder(plan.stops)
        self._openers = StopFinder(self._call_openers())

    async def run(self) -> Usage:
        plan, tools = self._plan, self._tools
        if tools.as_json:
            await self._run_pass(self._with_schema(tools.call_schema()))
            self._call_from_json()
        elif tools.forced and not plan.thinking:
            self._second_body = self._begin_call(tools.only)
        elif tools.offered:
            await self._run_pass(self._with_tools("required" if tools.forced else "auto"))
            if plan.schema and not self._called and self._finish == "stop":
                self._second_body = self._begin_json(plan.schema)
        else:
            await self._run_pass(self._with_schema(plan.schema))
        if self._second_body is not None:
            await self._run_second_pass(self._second_body)
        self._send_text(self._stops.feed(self._openers.flush()))
        self._send_text(self._stops.flush())
        reason = "tool_calls" if self._called and self._finish == "stop" else self._finish
        if reason == "stop" and plan.whole_schema:
            await asyncio.to_thread(self._validate, plan.whole_schema)
        self._usage.thinking = self._thinking_tokens
        self._reply.finish(self._index, reason, self._usage, self._stops.found)
        return self._usage

    def _validate(self, schema: Json) -> None:
        from veizik.prompt.validation import Validator  # jsonschema is slow to import.

        continued = "continue_final_message" in self._body
        begun = self._body["messages"][-1]["content"] if continued else ""
        try:
            breach = Validator(schema).breach(parse_json(begun + "".join(self._sent)))
        except ValueError as cause:
            breach = f"it is not JSON: {cause}."
        if breach and self._stops.found:
            message = f"The answer ended at a stop string, and breaks the schema: {breach}"
            raise ApiError(400, "invalid_value", f"{message} Try without `stop`.", "stop")
        if breach:
            advice = "The engine can't enforce every rule. State it in the prompt, or try again."
            message = f"The answer breaks the schema: {breach} {advice}"
            raise ApiError(500, "answer_breaks_schema", message)

    async def _run_second_pass(self, body: Json) -> None:
        if self._kept_tokens >= self._plan.limit:
            self._finish = "length"
            return
        self._in_second_pass, self._second_body, self._finish = True, None, ""
        first = self._usage
        await self._run_pass(body)
        usage, kept = self._usage, self._kept_tokens
        prompt = usage.prompt - kept
        # The second pass finds in the cache whatever a first pass has just read.
        cached = first.cached if first.prompt else usage.cached
        usage.prompt, usage.cached = prompt, min(cached, prompt)
        usage.completion += kept
        usage.prompt_seconds += first.prompt_seconds
        usage.completion_seconds += first.completion_seconds

    async def _run_pass(self, body: Json) -> None:
        plan = self._plan
        # A pass that may be cancelled needs token counts with every event, not only the last.
        watched = bool(plan.stops or plan.parses_calls)
        watched |= plan.thinking and self._reply.counts_thinking
        body = body | {"max_tokens": plan.limit - self._kept_tokens, "timings_per_token": watched}
        watched_or_long = watched or plan.engine.is_long(body)
        # A whole reply would repeat the text of a message that is continued.
        continued = "continue_final_message" in body
        if self._reply.streamed or watched_or_long or "n_probs" in body or continued:
            await plan.engine.generate(_PATH, body | {"stream": True}, self._on_event)
            return
        # With nothing to watch for, one whole reply is cheaper than an event for each token.
        whole = await plan.engine.generate(_PATH, body)
        choice = whole["choices"][0]
        self._on_event(whole | {"choices": [choice | {"delta": choice["message"]}]})

    def _on_event(self, event: Json) -> bool:
        """Handle one of the engine's events. Return True to end the pass."""
        if not event:
            self._reply.keep_alive()
            return False
        choice, timings = event["choices"][0], event.get("timings")
        if timings:
            self._usage = Usage.read(timings)
        if not self._finish and self._second_body is None:
            delta = choice["delta"]
            if (thought := delta.get("reasoning_content")) and not self._in_second_pass:
                self._thought.append(thought)
                self._kept_tokens = self._thinking_tokens = self._usage.completion
                self._reply.add_thinking(self._index, thought)
            if text := delta.get("content"):
                self._on_text(text, choice.get("logprobs", {}).get("content"))
            for call in delta.get("tool_calls", ()):
                self._on_call(call)
            if reason := choice["finish_reason"]:
                self._finish = self._finish or ("length" if reason == "length" else "stop")
        # One token can make several events, and only the last has the counts.
        return bool(timings and (self._finish or self._second_body is not None))

    def _on_text(self, text: str, tokens: list[Json] | None) -> None:
        plan, tools = self._plan, self._tools
        if self._in_second_pass and plan.schema is None:
            return  # This is the engine's echo of the opening that was filled in.
        if tools.as_json:
            self._withheld += text
        elif tools.forced:
            self._second_body = self._begin_call(tools.only)
        elif plan.schema and tools.offered and not self._in_second_pass:
            self._withheld += text
            if len(self._withheld) > min(_MAX_PREAMBLE, plan.limit // 2):
                self._second_body = self._begin_json(plan.schema)
        else:
            text = self._stops.feed(self._openers.feed(text))
            opener = self._openers.found
            self._send_text(text, None if not text and (opener or self._stops.found) else tokens)
            if self._stops.found or (opener and not tools.offered):
                self._finish = "stop"
                self._openers.flush()  # What it held comes after the stop.
            elif opener:
                # The model began a call without the tag's own token, so the engine saw only text.
                self._send_text(self._stops.flush())
                self._kept_tokens = self._usage.completion
                name = "" if opener == CALL_TAG else opener[len(_FUNCTION_TAG) : -1]
                self._second_body = self._begin_call(name)

    def _on_call(self, call: Json) -> None:
        function, only = call.get("function", {}), self._tools.only
        if only and function.get("name", only) != only:
            self._second_body = self._begin_call(only)
            return
        self._called = True
        piece = CallPiece(
            number=call["index"],
            id=f"call_{os.urandom(12).hex()}" if "id" in call else "",
            name=function.get("name", ""),
            arguments=function.get("arguments", ""),
        )
        self._reply.add_call(self._index, piece)

    def _call_from_json(self) -> None:
        try:
            call = json.loads(self._withheld, strict=False)
        except ValueError:
            self._finish = "length"  # Under the schema, only the token limit leaves it incomplete.
            return
        function = {"name": call["name"], "arguments": encode(call["arguments"]).decode()}
        self._on_call({"index": 0, "id": "", "function": function})

    def _send_text(self, text: str, tokens: list[Json] | None = None) -> None:
        if text or tokens:
            self._sent.append(text)
            self._reply.add_text(self._index, text, tokens)

    def _call_openers(self) -> list[str]:
        """Return the strings that show that the model has begun a call in its text."""
        plan = self._plan
        if plan.engine.tools != "xml" or not plan.parses_calls or plan.schema:
            return []
        names = [f"{_FUNCTION_TAG}{name}>" for name in self._tools.offered]
        return [CALL_TAG, *(names or [_FUNCTION_TAG])]

    def _with_tools(self, choice: str) -> Json:
        return self._body | {"tool_choice": choice, "parallel_tool_calls": self._plan.parallel}

    def _with_schema(self, schema: Json | None) -> Json:
        """Return the body for a pass that calls no tool."""
        body: Json = self._body | {"tool_choice": "none"}
        token = self._plan.engine.call_token
        if schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        if token is not None and (schema or self._plan.parses_calls):
            body["logit_bias"] = body.get("logit_bias", {}) | {str(token): False}
        return body

    def _begin_call(self, name: str) -> Json:
        sent = self._escaped(self._sent)
        opening = f"{CALL_TAG}\n{_FUNCTION_TAG}{name}>\n" if name else f"{CALL_TAG}\n"
        text = f"{sent}\n\n{opening}" if sent else opening
        # Without the echo, the engine would leave out the name that it was given.
        return self._continued(self._with_tools("required"), text) | {"echo": True}

    def _begin_json(self, schema: Json) -> Json:
        body = self._with_schema(schema)
        return self._continued(body, "") if self._thought else body

    def _continued(self, body: Json, text: str) -> Json:
        """Return a body that continues from the first pass's thinking, followed by `text`."""
        earlier = list(body["messages"])
        begun = earlier.pop() if "continue_final_message" in body else {}  # by the client
        prefill = {
            "role": "assistant",
            "reasoning_content": begun.get("reasoning_content", "") + self._escaped(self._thought),
            "content": begun.get("content", "") + text,
        }
        return body | {
            "messages": [*earlier, prefill],
            "continue_final_message": "content",
            "add_generation_prompt": False,
            "reasoning_budget_tokens": -1,
        }

    def _escaped(self, pieces: list[str]) -> str:
        """Join generated text, escaping any tag that would become a token when read again."""
        return self._plan.engine.escape_generated("".join(pieces)).strip()
