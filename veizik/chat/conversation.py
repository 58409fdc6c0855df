"""Holds a conversation's turns, and chooses which of them the model is shown."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from veizik.prompt.images import Picture

# Real text has about four, so text past this bound is known to be too long without counting.
_MAX_CHARACTERS_PER_TOKEN = 32


@dataclass(frozen=True)
class Turn:
    question: str
    pictures: tuple[Picture, ...] = ()
    thinking: str = ""
    answer: str = ""

    @property
    def min_tokens(self) -> int:
        return (len(self.question) + len(self.answer)) // _MAX_CHARACTERS_PER_TOKEN + 1


@dataclass
class Conversation:
    system: str = ""
    turns: list[Turn] = field(default_factory=list)
    forgotten: int = 0  # how many of the oldest turns are saved but not shown to the model

    @property
    def remembered(self) -> list[Turn]:
        return self.turns[self.forgotten :]


def messages(
    system: str, earlier: Sequence[Turn], new: Turn, escape: Callable[[str], str], *, vision: bool
) -> list[dict[str, Any]]:
    """Build a request's messages. Thinking is left out, so each request extends the last."""

    def text(words: str) -> str:
        return escape(words.encode(errors="replace").decode())

    def question(turn: Turn) -> dict[str, Any]:
        content: Any = text(turn.question)
        if turn.pictures and vision:
            urls = [{"type": "image_url", "image_url": {"url": p.data_url}} for p in turn.pictures]
            content = [*urls, {"type": "text", "text": content}]
        return {"role": "user", "content": content}

    found: list[dict[str, Any]] = [{"role": "system", "content": text(system)}] if system else []
    for turn in earlier:
        found += [question(turn), {"role": "assistant", "content": text(turn.answer)}]
    return [*found, question(new)]


def turns_to_keep(
    turns: Sequence[Turn], length: Callable[[int], int], context: int, reply: int
) -> int:
    """Return how many of the newest turns leave `reply` tokens free.

    `length` gives the tokens of the whole request, with that many of the newest turns in it.
    Dropping any turn makes the engine read all the others again, so when some must go, enough go to
    free half of the context.
    """
    possible = least = 0
    for turn in reversed(turns):
        least += turn.min_tokens
        if least > context:
            break
        possible += 1

    if possible == len(turns) and length(possible) <= context - reply:
        return possible
    kept = bisect_left(range(1, possible + 1), True, key=lambda n: length(n) > context // 2)
    # A question is most often about the last answer, so that stays if it can.
    return kept or int(possible > 0 and length(1) <= context - reply)
