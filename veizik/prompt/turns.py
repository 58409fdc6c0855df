"""Arranges a conversation's turns in an order that the model's chat template accepts.

A turn changes only because of its neighbours, so a longer conversation starts with the same prompt.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from veizik_base.errors import UsageError

_MISTRAL_ID_LENGTH = 9


@dataclass
class Call:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass
class Turn:
    role: str
    parts: list[Any] = field(default_factory=list)  # lines of text, and images
    thinking: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""  # of the call that a tool's turn answers


@dataclass(frozen=True, kw_only=True)
class TemplateRules:
    alternates: bool = False  # It refuses two turns of one role, as Mistral's and Gemma's do.
    most_calls: int | None = None  # in one turn, if it has a limit
    drops_thinking: bool = False  # before the last user turn, as Qwen3.5's does

    @classmethod
    def probe(
        cls, properties: Mapping[str, Any], call_engine: Callable[[str, Mapping[str, object]], Any]
    ) -> TemplateRules:
        alternates = False
        try:
            call_engine("/apply-template", {"messages": [{"role": "user", "content": "a"}] * 2})
        except UsageError:
            alternates = True
        able, text = properties["chat_template_caps"], properties["chat_template"]
        one_call = 1 if able["supports_tool_calls"] else 0
        return cls(
            alternates=alternates,
            most_calls=None if one_call and able["supports_parallel_tool_calls"] else one_call,
            drops_thinking="last_query_index" in text and "<function=" in text,
        )

    def arrange(self, turns: list[Turn]) -> list[Turn]:
        """Return `turns`, which hold no system message, as the template can take them."""
        roles = {turn.role for turn in turns}
        needs_user = self.alternates or ("tool" in roles and "user" not in roles)
        if needs_user and turns and turns[0].role == "assistant":
            turns = [Turn("user"), *turns]
        turns = list(_stray_as_text(turns, all_calls=self.most_calls == 0))
        if self.most_calls == 1:
            turns = list(_one_call_each(turns))
        return _alternating(turns) if self.alternates else turns


def keep_thinking(turns: list[Turn]) -> None:
    """Write earlier thinking into the text, where Qwen3.5's template leaves it as it was.

    Otherwise each user turn changes the prompt back to the one before, and an agent's whole run of
    calls is read again.
    """
    last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=0)
    for turn in turns[:last_user]:
        if turn.role == "assistant":
            if "</think>" not in (text := "\n".join(turn.parts).strip()):
                turn.parts = [f"<think>\n{turn.thinking.strip()}\n</think>\n\n{text}"]
            turn.thinking = " "  # With none, the template would find the tags and cut them out.


def _stray_as_text(turns: list[Turn], *, all_calls: bool) -> Iterator[Turn]:
    """Give a result with no call to the user. With `all_calls`, every call becomes text too."""
    called = False
    for turn in turns:
        if all_calls:
            calls = [{"name": call.name, "arguments": call.arguments} for call in turn.calls]
            turn.parts += [json.dumps(call, ensure_ascii=False) for call in calls]
            turn.calls = []
        if turn.role != "tool":
            called = bool(turn.calls)
        elif not called:
            turn = Turn("user", ["The tool's result:", *turn.parts])
        yield turn


def _one_call_each(turns: list[Turn]) -> Iterator[Turn]:
    """Put each of a turn's calls before its own result."""
    answered_at = {turn.call_id: at for at, turn in enumerate(turns) if turn.role == "tool"}
    waiting: list[Call] = []
    for at, turn in enumerate(turns):
        if turn.calls:
            first, *waiting = sorted(turn.calls, key=lambda c: answered_at.get(c.id, len(turns)))
            turn.calls = [first]
        elif waiting and turn.role == turns[at - 1].role == "tool":
            yield Turn("assistant", calls=[waiting.pop(0)])
        yield turn


def _alternating(turns: list[Turn]) -> list[Turn]:
    """Merge neighbours. To these templates, calls and their results are part of the user's turn."""
    merged: list[Turn] = []
    for turn in turns:
        turn.call_id = _short_id(turn.call_id)
        for call in turn.calls:
            call.id = _short_id(call.id)
        last = merged[-1] if merged else Turn("")
        if turn.role == "user" and last.calls:
            merged.append(Turn("tool", turn.parts, call_id=last.calls[-1].id))
        elif turn.role == last.role != "tool" or (last.role, turn.role) == ("tool", "user"):
            last.parts += ["", *turn.parts] if last.parts else turn.parts
            last.calls += turn.calls
        else:
            merged.append(turn)
    return merged


def _short_id(call_id: str) -> str:
    """Return an id of the only length that Mistral's templates take."""
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:_MISTRAL_ID_LENGTH]
