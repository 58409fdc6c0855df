"""Saved conversations, and the lines typed in earlier ones."""

from __future__ import annotations

import base64
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from veizik.chat.conversation import Conversation, Turn
from veizik.site.home import Home
from veizik_base.errors import InputError, UsageError, VeizikError, explaining
from veizik_base.fields import Fields
from veizik_base.files import link_target, read_record, read_text, user_path, write_record
from veizik_base.locks import locked

if TYPE_CHECKING:
    from veizik.prompt.images import Picture

_LOG = logging.getLogger(__name__)
_FORMAT = _HISTORY_FORMAT = 1
MAX_BYTES = 256 << 20
_PRIVATE = 0o600
_HISTORY_LINES = 1000
_LONGEST_HISTORY_LINE = 10_000
_LAST_TYPED, _LAST_QUESTION = "last-chat.json", "last-question.json"


@dataclass(frozen=True)
class LastChat:
    conversation: Conversation
    model: str
    typed: bool  # It was held at a terminal, and is not a single question or a script.


@dataclass(frozen=True)
class FileVersion:
    """A file as it was at one moment. Two are equal only if nothing wrote to it in between."""

    path: Path
    stamp: tuple[int, int, int] | None

    @classmethod
    def of(cls, path: Path) -> FileVersion:
        try:
            status = path.stat()
        except OSError:
            return cls(path, None)
        return cls(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@contextmanager
def one_chat_at_a_time(home: Home) -> Iterator[None]:
    """Keep other chats from saving a conversation or the history during the block."""
    with ExitStack() as stack:
        # If the state folder is full or read-only, a conversation can still be saved elsewhere.
        with suppress(VeizikError):
            stack.enter_context(locked(home.state, name=".chat.lock"))
        yield


def folder(home: Home) -> Path:
    return home.state / "chats"


def names(home: Home) -> list[str]:
    return sorted(path.stem for path in folder(home).glob("*.json"))


def locate(home: Home, name: str) -> Path:
    """Return a saved conversation's file: a path as given, or a name in the chats folder."""
    if "/" in name or name.lower().endswith(".json"):
        return typed_path(name)
    return typed_path(f"{folder(home)}/{name}.json")


def typed_path(text: str) -> Path:
    if "\0" in text:
        raise UsageError("A file's name can't hold a NUL character.", "Type it again.")
    return user_path(text)


def save(path: Path, conversation: Conversation, model: str) -> None:
    turns = [
        {
            "question": turn.question,
            "images": [base64.b64encode(picture.png).decode() for picture in turn.pictures],
            "thinking": turn.thinking,
            "answer": turn.answer,
        }
        for turn in conversation.turns
    ]
    values = {"model": model, "system": conversation.system, "turns": turns}
    with explaining(f"write {path}"):
        write_record(link_target(path), _FORMAT, values, _PRIVATE)


def load(path: Path) -> Conversation:
    """Read a saved conversation, in any encoding that an editor may have saved it in."""
    return _load(path)[0]


def find(home: Home, name: str) -> tuple[FileVersion, Conversation]:
    path = locate(home, name)
    if path.parent == folder(home) and path.stem not in (known := names(home)):
        raise InputError(
            f"There is no saved conversation {name[:100]!r}.",
            f"These are saved: {', '.join(known)}." if known else "/save NAME makes one.",
        )
    # The version is taken first, so that a save during the reading counts as a change.
    return FileVersion.of(path), load(path)


def save_last(home: Home, conversation: Conversation, model: str, *, typed: bool) -> None:
    """Keep a typed conversation, or else a question, in place of the last of its kind.

    A question's file exists only while it is the newer of the two, so no clock is needed.
    """
    question = home.state / _LAST_QUESTION
    save(home.state / _LAST_TYPED if typed else question, conversation, model)
    if typed:
        with explaining(f"remove {question}"):
            question.unlink(missing_ok=True)


def load_last(home: Home, *, prefer_typed: bool = False) -> LastChat:
    """Return what last got an answer. `prefer_typed` passes over a question if it can."""
    for name in (_LAST_TYPED, _LAST_QUESTION) if prefer_typed else (_LAST_QUESTION, _LAST_TYPED):
        if (home.state / name).exists():
            conversation, record = _load(home.state / name)
            return LastChat(conversation, record.text("model"), typed=name == _LAST_TYPED)
    raise InputError("There is no conversation to continue.", "Leave out --continue.")


def _load(path: Path) -> tuple[Conversation, Fields]:
    text = read_text(path, "conversation", MAX_BYTES)
    hint = "Name a file that /save wrote, or correct this one."
    record = Fields.parse(text, f"The conversation {path}", InputError, hint)
    if not record.has("turns"):
        raise InputError(f"{path} is not a saved conversation.", hint)
    record.expect_format(_FORMAT)
    turns = [
        Turn(
            turn.text("question"),
            tuple(_picture(turn, data, path) for data in turn.texts("images")),
            turn.text("thinking", ""),
            turn.text("answer"),
        )
        for turn in record.children("turns")
    ]
    return Conversation(record.text("system", ""), turns), record


def _picture(turn: Fields, data: str, path: Path) -> Picture:
    from veizik.engine.launch import DEFAULT_IMAGE_PIXELS
    from veizik.prompt.images import load_picture

    try:
        image = base64.b64decode(data, validate=True)
    except ValueError:
        turn.fail("an image is not base64")
    return load_picture(image, DEFAULT_IMAGE_PIXELS, f"image in {path}")


def read_history(home: Home) -> list[str]:
    """Return the lines typed before, oldest first, or none if they can't be read."""
    try:
        return _history(home)
    except VeizikError as cause:
        _LOG.debug("The chat history is not used: %s", cause.message)
        return []


def add_history(home: Home, line: str) -> None:
    if len(line) <= _LONGEST_HISTORY_LINE:
        # Read again, to keep what other chats have added. A newer format is left as it is.
        with suppress(VeizikError), one_chat_at_a_time(home):
            lines = [*_history(home), line][-_HISTORY_LINES:]
            write_record(_history_path(home), _HISTORY_FORMAT, {"lines": lines}, _PRIVATE)


def _history(home: Home) -> list[str]:
    with suppress(InputError):
        if record := read_record(_history_path(home), _HISTORY_FORMAT, InputError, ""):
            return list(record.texts("lines"))
    return []


def _history_path(home: Home) -> Path:
    return home.state / "chat-history.json"
