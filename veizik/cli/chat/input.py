"""The chat's prompt: editing, history, pastes and completion."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from veizik.chat import saved
from veizik.chat.options import SETTINGS
from veizik.cli import console
from veizik.cli.chat.slash_commands import HELP
from veizik.cli.shared.options import model_names
from veizik.site import Site
from veizik_base.errors import VeizikError

_QUOTES = '"""'


class LineEditor:
    def __init__(self, site: Site, *, save: bool) -> None:
        self._session: PromptSession[str] = PromptSession(
            [("bold", ">>> ")],
            multiline=True,
            prompt_continuation=lambda width, line, wrapped: "" if wrapped else "... ",
            history=_History(site) if save else InMemoryHistory(),
            completer=_Completer(site),
            complete_style=CompleteStyle.READLINE_LIKE,
            complete_while_typing=False,
            key_bindings=_keys(),
            enable_suspend=True,
            output=None if sys.stdout.isatty() else create_output(sys.stderr),
        )

    def read(self) -> str | None:
        """Return a message or a command, or None after Ctrl-D."""
        try:
            return _unquoted(self._session.prompt())
        except KeyboardInterrupt:
            if not self._session.default_buffer.text:
                console.note("To leave, press Ctrl-D or type /exit.", "dim")
            return ""
        except EOFError:
            return None


def _unquoted(text: str) -> str:
    """Remove triple quotes that enclose the whole message, and leave any others."""
    whole = text.rstrip()
    if whole.startswith(_QUOTES) and whole.endswith(_QUOTES) and whole.count(_QUOTES) == 2:
        inner = whole[3:-3].strip("\n")
        return f" {inner}" if inner.startswith("/") else inner
    return text


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.text.startswith(_QUOTES) and buffer.text.count(_QUOTES) == 1:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=~is_searching)
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


class _History(History):
    def __init__(self, site: Site) -> None:
        super().__init__()
        self._site = site

    def load_history_strings(self) -> Iterable[str]:
        return reversed(saved.read_history(self._site))

    def store_string(self, string: str) -> None:
        if string.strip() and not string.startswith(" "):
            saved.add_history(self._site, string)


class _Completer(Completer):
    def __init__(self, site: Site) -> None:
        self._site = site

    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterator[Completion]:
        command, space, typed = document.text_before_cursor.partition(" ")
        words: Iterable[str] = ()
        if command.startswith("/") and not space:
            words, typed = HELP, command
        elif command == "/think":
            words = ("on", "off")
        elif command == "/set":
            words = SETTINGS
        elif command == "/model":
            with suppress(VeizikError):
                words = [*model_names(), *self._site.config.aliases]
        elif command in ("/save", "/load") and "/" not in typed:
            words = saved.names(self._site)
        elif command in ("/save", "/load", "/image", "/file"):
            paths = PathCompleter(expanduser=True)
            yield from paths.get_completions(Document(typed), complete_event)
        yield from (Completion(word, -len(typed)) for word in words if word.startswith(typed))
