"""Follows one answer through its phases, from the engine's events."""

from typing import Literal

from msgspec import Struct

from veizik.engine.protocol import Json

Phase = Literal["checking", "waiting", "loading", "restoring", "reading", "writing", "idle"]


class Progress(Struct):
    """The field names are keys of `ps --json`. Rates are in tokens a second."""

    phase: Phase = "waiting"
    prompt_tokens: int = 0  # 0 until the engine has begun
    reused_tokens: int = 0
    read_tokens: int = 0
    written_tokens: int = 0
    read_rate: float = 0
    write_rate: float = 0

    def update(self, event: Json) -> None:
        """Take in an event of a stream, or a whole reply."""
        if reading := event.get("prompt_progress"):
            self.prompt_tokens, self.reused_tokens = reading["total"], reading["cache"]
            self.read_tokens = max(0, reading["processed"] - reading["cache"])
            self.read_rate = 1000 * self.read_tokens / max(1, reading["time_ms"])
            self.phase = "reading"
        elif timings := event.get("timings"):
            self.reused_tokens, self.read_tokens = timings["cache_n"], timings["prompt_n"]
            self.prompt_tokens = self.reused_tokens + self.read_tokens
            self.read_rate = timings["prompt_per_second"] or 0
            self.write_rate = timings["predicted_per_second"] or 0
            self.phase, self.written_tokens = "writing", timings["predicted_n"]
        elif event:  # An event is nearly always one token, and the last has the exact count.
            self.phase, self.written_tokens = "writing", self.written_tokens + 1

    @property
    def summary(self) -> str:
        """A finished answer's counts and speeds, for a log."""

        def at(rate: float) -> str:
            return f" at {rate:.1f}/s" if rate else ""

        read = f"{self.read_tokens} tokens read{at(self.read_rate)}"
        written = f"{self.written_tokens} written{at(self.write_rate)}"
        return f"{read}, {self.reused_tokens} reused, {written}"

    def __str__(self) -> str:
        if self.phase == "reading" and self.prompt_tokens:
            unread = self.prompt_tokens - self.reused_tokens
            reused = f" ({self.reused_tokens:,} reused)" if self.reused_tokens else ""
            return f"reading {self.read_tokens:,} of {unread:,} tokens{reused}"
        return f"writing token {self.written_tokens:,}" if self.written_tokens else self.phase
