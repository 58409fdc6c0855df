"""Saved conversations, and the lines typed in earlier ones."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import field

from veizik.chat.conversation import Conversation, Turn
from veizik.site import Site
from veizik_base.errors import InputError, UsageError, VeizikError, explaining
from veizik_base.files import link_target, read_text, user_path
from veizik_base.platform.layouts import HERE
from veizik_base.platform.locks import locked
from veizik_base.records import RecordFormat
from veizik_base.schema import JsonReader, Schema

if TYPE_CHECKING:
    from veizik.prompt.images import Picture

_LOG = logging.getLogger(__name__)
_VERSION = 1
MAX_BYTES = 256 << 20
_PRIVATE = 0o600
_HISTORY_LINES = 1000
_LONGEST_HISTORY_LINE = 10_000
_HISTORY_FILE = "chat-history.json"
_LAST_TYPED, _LAST_QUESTION = "last-chat.json", "last-question.json"


class _SavedTurn(Schema, kw_only=True, frozen=True):
    question: str
    images: tuple[bytes, ...] = ()
    thinking: str = ""
    answer: str


class _SavedChat(Schema, kw_only=True, frozen=True):
    model: str = ""
    system: str = ""
    turns: list[_SavedTurn]
    settings: dict[str, bool | int | float | None] = field(default_factory=dict)


class _History(Schema, frozen=True):
    lines: tuple[str, ...] = ()


_CHAT, _HISTORY = RecordFormat(_SavedChat, _VERSION), RecordFormat(_History, error=InputError)


@dataclass(frozen=True)
class LastChat:
    conversation: Conversation
    model: str
    settings: Mapping[str, Any]  # those that were changed during it
    typed: bool  # It was held at a terminal, and is not a single question or a script.


class ChatFile:
    """The file that a chat was last saved in or loaded from."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self.path: Path | None = None
        # The versions that may be replaced: the chat's own, and one that the user was warned of.
        self._own: object = None
        self._warned_of: object = None

    def load(self, name: str) -> Conversation:
        path = locate(self._site, name)
        if path.parent == folder(self._site) and path.stem not in (known := names(self._site)):
            raise InputError(
                f"There is no saved conversation {name[:100]!r}.",
                f"These are saved: {', '.join(known)}." if known else "/save NAME makes one.",
            )
        # The version is taken first, so that a save during the reading counts as a change.
        self._own, self.path, conversation = _version(path), path, load(path)
        return conversation

    def save(self, name: str, conversation: Conversation, model: str) -> Path:
        """Raise UsageError, once, for a file whose contents this chat did not load or save."""
        dated = time.strftime("%Y-%m-%d-%H%M%S")
        path = self.path if self.path and not name else locate(self._site, name or dated)
        with _one_chat_at_a_time(self._site):
            if os.path.lexists(path) and _version(path) not in (self._own, self._warned_of):
                if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file can raise)
                    raise UsageError(f"{path} is not a file.", "Give a name, or a file's path.")
                self._warned_of = _version(path)
                changed = "has changed since this chat loaded or saved it"
                raise UsageError(
                    f"{path} {changed if path == self.path else 'exists already'}.",
                    "Choose another name, or repeat this to replace it.",
                )
            save(path, conversation, model)
            self.path, self._own, self._warned_of = path, _version(path), None
        return path


def _version(path: Path) -> object:
    """Return a value that changes whenever the file is written."""
    with suppress(OSError):
        status = path.stat()
        return path, status.st_ino, status.st_size, status.st_mtime_ns
    return path


@contextmanager
def _one_chat_at_a_time(site: Site) -> Iterator[None]:
    """Keep other chats from saving a conversation or the history during the block."""
    with ExitStack() as stack:
        # If the state folder is full or read-only, a conversation can still be saved elsewhere.
        with suppress(VeizikError):
            stack.enter_context(locked(site.state, name=".chat.lock"))
        yield


def folder(site: Site) -> Path:
    return site.state / "chats"


def names(site: Site) -> list[str]:
    return sorted(path.stem for path in folder(site).glob("*.json"))


def locate(site: Site, name: str) -> Path:
    """Return a saved conversation's file: a path as given, or a name in the chats folder."""
    if "/" in name or os.sep in name or name.lower().endswith(".json"):
        return typed_path(name)
    return typed_path(f"{folder(site)}/{HERE.file_name(name)}.json")


def typed_path(text: str) -> Path:
    if "\0" in text:
        raise UsageError("A file's name can't hold a NUL character.", "Type it again.")
    return user_path(text)


def save(
    path: Path, conversation: Conversation, model: str, settings: dict[str, Any] | None = None
) -> None:
    turns = [
        _SavedTurn(
            question=turn.question,
            images=tuple(picture.png for picture in turn.pictures),
            thinking=turn.thinking,
            answer=turn.answer,
        )
        for turn in conversation.turns
    ]
    record = _SavedChat(
        model=model, system=conversation.system, turns=turns, settings=settings or {}
    )
    with explaining(f"write {path}"):
        _CHAT.write(link_target(path), record, _PRIVATE)


def load(path: Path) -> Conversation:
    """Read a saved conversation, in any encoding that an editor may have saved it in."""
    return _load(path)[0]


def save_last(site: Site, last: LastChat) -> None:
    """Keep a typed conversation, or else a question, in place of the last of its kind.

    A question's file exists only while it is the newer of the two, so no clock is needed.
    """
    question = site.state / _LAST_QUESTION
    path = site.state / _LAST_TYPED if last.typed else question
    save(path, last.conversation, last.model, dict(last.settings))
    if last.typed:
        with explaining(f"remove {question}"):
            question.unlink(missing_ok=True)


def load_last(site: Site, *, prefer_typed: bool = False) -> LastChat:
    """Return what last got an answer. `prefer_typed` passes over a question if it can."""
    for name in (_LAST_TYPED, _LAST_QUESTION) if prefer_typed else (_LAST_QUESTION, _LAST_TYPED):
        if (site.state / name).exists():
            return LastChat(*_load(site.state / name), typed=name == _LAST_TYPED)
    raise InputError("There is no conversation to continue.", "Leave out --continue.")


def _load(path: Path) -> tuple[Conversation, str, Mapping[str, Any]]:
    """Return a saved conversation, its model and its settings."""
    text = read_text(path, "conversation", MAX_BYTES)
    hint = "Name a file that /save wrote, or correct this one."
    reader = JsonReader(f"The conversation {path}", InputError, hint)
    if '"turns"' not in text:
        reader.parse(text, Schema)  # A file that was cut short is called damaged instead.
        raise InputError(f"{path} is not a saved conversation.", hint)
    record = reader.parse(text, _SavedChat, newest=_VERSION)
    turns = [
        Turn(t.question, tuple(_picture(data, path) for data in t.images), t.thinking, t.answer)
        for t in record.turns
    ]
    return Conversation(record.system, turns), record.model, record.settings


def _picture(data: bytes, path: Path) -> Picture:
    from veizik.engine.launch import DEFAULT_IMAGE_PIXELS
    from veizik.prompt.images import load_picture

    return load_picture(data, DEFAULT_IMAGE_PIXELS, f"image in {path}")


def read_history(site: Site) -> list[str]:
    """Return the lines typed before, oldest first, or none if they can't be read."""
    try:
        return _history(site)
    except VeizikError as cause:
        _LOG.debug("The chat history is not used: %s", cause.message)
        return []


def add_history(site: Site, line: str) -> None:
    if len(line) <= _LONGEST_HISTORY_LINE:
        # Read again, to keep what other chats have added. A newer format is left as it is.
        with suppress(VeizikError), _one_chat_at_a_time(site):
            lines = (*_history(site), line)[-_HISTORY_LINES:]
            _HISTORY.write(site.state / _HISTORY_FILE, _History(lines), _PRIVATE)


def _history(site: Site) -> list[str]:
    with suppress(InputError):
        if record := _HISTORY.read(site.state / _HISTORY_FILE):
            return list(record.lines)
    return []
