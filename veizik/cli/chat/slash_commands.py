"""The commands that begin with a slash."""

import os
import re
import shlex
from contextlib import suppress

from veizik.chat import saved
from veizik.chat.conversation import Conversation
from veizik.chat.models import chat_models
from veizik.chat.options import SETTINGS, read_setting
from veizik.chat.session import Chat
from veizik.cli import console
from veizik.cli.shared.text_input import read_prompt_file
from veizik.site import Site
from veizik_base.errors import InputError, UsageError
from veizik_base.report import plural

HELP = {
    "/help": ("", "Show this."),
    "/clear": ("", "Start again, with the same system message."),
    "/retry": ("", "Ask the last question again."),
    "/model": ("[NAME]", "Go on with another model, or list them."),
    "/set": ("[NAME VALUE|default]", "Change a setting such as temperature, or list them."),
    "/system": ("[TEXT|off]", "Show, set or remove the system message."),
    "/think": ("[on|off]", "Switch thinking."),
    "/file": ("FILE", "Add a text file to your next message."),
    "/image": ("FILE", "Show the model a picture with your next message."),
    "/save": ("[NAME|FILE]", "Save the conversation."),
    "/load": ("[NAME|FILE]", "Continue a saved conversation, or list them."),
    "/stats": ("", "Show the context used and the last answer's speed."),
    "/exit": ("", "Leave."),
}
_KEYS = (
    ("Alt-Enter", 'Start a new line. So does Enter between """ and """.'),
    ("Up, Ctrl-R", "Recall or search earlier messages."),
    ("Ctrl-C", "Stop the answer, or drop what you have typed."),
    ("Ctrl-D", "Leave."),
)
_ALIASES = {"/?": "/help", "/bye": "/exit", "/quit": "/exit"}
# One word, so that "/etc/hosts is empty" and "// a comment" are messages.
_COMMAND = re.compile(r"(/[a-z]+|/\?)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)


def parse(line: str) -> tuple[str, str] | None:
    """Return the command and its argument, or None if the line is a message."""
    if not (found := _COMMAND.fullmatch(line)):
        return None
    name, argument = found.group(1).lower(), (found.group(2) or "").strip()
    name = _ALIASES.get(name, name)
    if name not in HELP:
        from difflib import get_close_matches

        guess = "".join(
            f"Did you mean {close}? " for close in get_close_matches(name[:20], HELP, 1)
        )
        raise UsageError(
            f"There is no command {name[:100]}.",
            f"{guess}/help lists them. To send it as a message, put a space first.",
        )
    if argument and not HELP[name][0]:
        raise UsageError(f"{name} takes nothing after it.", f"Type {name} alone.")
    return name, argument


class Commands:
    """Runs all commands but /exit and /retry."""

    def __init__(self, site: Site, chat: Chat, file: saved.ChatFile) -> None:
        self._site, self._chat, self._file = site, chat, file
        self._texts: list[str] = []  # from /file

    def run(self, name: str, argument: str) -> None:
        method = getattr(self, "_add_file" if name == "/file" else f"_{name[1:]}")
        method(argument) if HELP[name][0] else method()

    def with_files(self, line: str) -> str:
        """Return the message with the files that wait for it, and make room for them."""
        texts, self._texts = self._texts, []
        message = "\n\n".join([line, *texts])
        if texts:
            self._chat.grow_context_for(message)
        return message

    def _help(self) -> None:
        chat = self._chat
        applies = {"/image": chat.vision, "/think": chat.thinking is not None}
        rows = [(f"{n} {takes}", does) for n, (takes, does) in HELP.items() if applies.get(n, True)]
        console.table([*rows, ("", ""), *_KEYS])

    def _clear(self) -> None:
        self._chat.switch_to(Conversation(self._chat.conversation.system))
        self._file, self._texts = saved.ChatFile(self._site), []
        _confirm("The conversation is cleared.")

    def _model(self, name: str) -> None:
        chat = self._chat
        if name:
            chat.switch_model(name)
            _confirm(describe(chat))
            return
        for each in chat_models(chat.engine.licensed):
            console.say(f"{each} (in use)" if each == chat.model.key else each)

    def _set(self, text: str) -> None:
        # Ollama's users type "/set parameter NAME VALUE".
        words = text.lower().replace("=", " ").removeprefix("parameter ").split()
        if not words:
            now = self._chat.settings()
            console.table([(n, "default" if now.get(n) is None else now[n]) for n in SETTINGS])
            return
        name, value = read_setting(words)
        self._chat.change(name, value)
        _confirm(f"{name} is {'back at its default' if value is None else value}.")

    def _add_file(self, text: str) -> None:
        if not text:
            raise UsageError("/file needs a file.", "Type its path, or drag it onto the window.")
        path = saved.typed_path(_unquote_path(text))
        if not (content := read_prompt_file(path, "file").rstrip()):
            raise InputError(f"The file {path} is empty.", "Name one that has text in it.")
        self._texts.append(f"The file {path.name}:\n{content}")
        _confirm(f"The file goes with your next message, as {plural(len(content), 'character')}.")

    def _system(self, text: str) -> None:
        conversation = self._chat.conversation
        if text:
            conversation.system = "" if text.lower() == "off" else text
            _confirm(f"The system message is {'set' if conversation.system else 'removed'}.")
        else:
            console.say(conversation.system or "There is no system message.")

    def _think(self, word: str) -> None:
        wanted = {"": not self._chat.thinking, "on": True, "off": False}.get(word.lower())
        if wanted is None:
            raise UsageError("/think takes on or off.", "Alone, it switches to the other.")
        self._chat.think(wanted)
        _confirm(f"Thinking is {'on' if wanted else 'off'}.")

    def _image(self, text: str) -> None:
        if not text:
            raise UsageError("/image needs a file.", "Type its path, or drag it onto the window.")
        picture = self._chat.attach(saved.typed_path(_unquote_path(text)))
        _confirm(f"The image goes with your next message, as {picture.tokens:,} tokens.")

    def _save(self, name: str) -> None:
        path = self._file.save(_unquote_path(name), self._chat.conversation, self._chat.model.key)
        _confirm(f"Saved in {path}")

    def _load(self, name: str) -> None:
        if not name:
            console.say("\n".join(saved.names(self._site)) or "No conversation is saved yet.")
            return
        self._chat.switch_to(self._file.load(_unquote_path(name)))
        self._texts = []
        self.recall()

    def recall(self) -> None:
        """Remind the user where a loaded conversation stopped."""
        source = self._file.path or "the last conversation."
        turns = self._chat.conversation.turns
        _confirm(f"Loaded {plural(len(turns), 'turn')} from {source}")
        for turn in turns[-1:]:
            _confirm(f"You: {_brief(turn.question)}\nModel: {_brief(turn.answer)}")

    def _stats(self) -> None:
        chat, stats, loaded = self._chat, self._chat.stats, self._chat.engine.loaded
        conversation = chat.conversation
        forgotten = f", {conversation.forgotten} forgotten" if conversation.forgotten else ""
        used = f"{stats.context_tokens:,} of " if stats else ""
        sampling = ", ".join(f"{name} {value}" for name, value in chat.sampling().items())
        rows = [
            ("Model", f"{chat.model.key}, {loaded.mode}, {loaded.weights_type}"),
            ("Runs on", loaded.placement),
            ("Sampling", sampling or "the engine's defaults"),
            ("Turns", f"{len(conversation.turns)}{forgotten}"),
            ("Context", f"{used}{chat.context:,} tokens"),
        ]
        if stats:
            reused = f", and reused {stats.reused_tokens:,}"
            rows += [
                ("Read", f"{stats.read_tokens:,} tokens at {stats.read_rate:.0f} a second{reused}"),
                ("Wrote", f"{stats.written_tokens:,} tokens at {stats.write_rate:.1f} a second"),
                ("First token", f"{stats.first_token_seconds:.2f} seconds"),
            ]
        console.table(rows)


def describe(chat: Chat) -> str:
    return f"{chat.model.name}, {chat.engine.loaded.mode}, on {chat.engine.loaded.placement}."


def _unquote_path(text: str) -> str:
    """Undo the quoting that a terminal adds to the path of a file that is dragged onto it."""
    if text.startswith("file://"):
        from urllib.parse import unquote

        return unquote(text.removeprefix("file://"), errors="surrogateescape")
    if text.startswith(("'", '"')) or "\\" in text:
        with suppress(ValueError):
            if len(words := shlex.split(text.replace(os.sep, "/"))) == 1:
                return words[0]
    return text


def _brief(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 200 else f"{line[:200]}…"


def _confirm(text: str) -> None:
    console.note(text, "dim")
