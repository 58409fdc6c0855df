"""Holds a conversation of many messages, typed at a terminal or piped in as lines."""

import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from veizik.chat.session import Chat, Listener
from veizik.cli import console
from veizik.cli.chat.plain import plain_output
from veizik.cli.chat.slash_commands import Commands, parse
from veizik.cli.shared.text_input import stdin_lines
from veizik.guard.weights import WeightsChangedError
from veizik.site import Site
from veizik_base.errors import VeizikError


class Loop:
    """Takes each line as a message or a command. `remember` saves the chat for --continue."""

    def __init__(self, chat: Chat, commands: Commands, remember: Callable[[], None]) -> None:
        self._chat, self._commands, self._remember = chat, commands, remember

    def read_piped(self) -> None:
        for line in stdin_lines():
            if not self._handle(line, plain=True):
                return

    def read_typed(self, site: Site, *, save: bool) -> None:
        """Read and answer until the user leaves, or the weights change under an answer."""
        from veizik.cli.chat.input import LineEditor

        plain = not sys.stdout.isatty() or os.environ.get("TERM", "dumb") == "dumb"
        editor = LineEditor(site, save=save)
        while True:
            line = None
            try:
                try:
                    line = editor.read()
                    if line is None or not self._handle(line, plain=plain):
                        return
                    if line.strip():
                        console.note()
                except VeizikError as error:
                    command, _ = parse(line or "") or ("", "")
                    if isinstance(error, WeightsChangedError) and command in ("", "/retry"):
                        raise
                    console.failure(error)
                    console.note()
                except KeyboardInterrupt:
                    console.note("Stopped.\n", "dim")
            except KeyboardInterrupt:
                continue  # Ctrl-C was pressed again while the first was being reported.

    def _handle(self, line: str, *, plain: bool) -> bool:
        """Answer a message or run a command. Return False if the user asked to leave."""
        name, argument = parse(line) or ("", "")
        if name == "/retry":
            self._answer(self._chat.retry, plain=plain)
        elif name and name != "/exit":
            self._commands.run(name, argument)
            if name in ("/set", "/think"):
                self._remember()
        elif not name and line.strip():
            message = self._commands.with_files(line.rstrip())
            self._answer(partial(self._chat.ask, message), plain=plain)
        return name != "/exit"

    def _answer(self, ask: Callable[[Listener], str], *, plain: bool) -> None:
        view: AbstractContextManager[Listener]
        if plain:
            view = plain_output()
        else:
            from veizik.cli.chat.screen import markdown_output

            view = markdown_output()
        try:
            with view as listener:
                cut_short = ask(listener)
        finally:
            self._remember()
        if cut_short:
            console.note(cut_short, "dim")
        self._chat.prefill()
