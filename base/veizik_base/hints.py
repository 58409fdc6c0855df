"""Advice that keeps its commands apart from its text, so that it can be worded for its reader.

`veizik repair` is the right advice for most users, but on a system install only root may run it.
The code that gives the advice doesn't know who will read it, so it marks what the command changes:

    Hint("Run ", InstallCommand("repair"), " to restore it.")

`veizik.site.advice` words each hint once, where it is shown. Plain text is never reworded, so a
command that any account may run needs no mark.
"""

from typing import Self


class Command(str):
    """A veizik command, which reads as `veizik ARGUMENTS` with its backticks."""

    arguments: str

    def __new__(cls, arguments: str) -> Self:
        command = super().__new__(cls, f"`veizik {arguments}`")
        command.arguments = arguments
        return command

    def __getnewargs__(self) -> tuple[str]:
        return (self.arguments,)


class InstallCommand(Command):
    """Changes the engine or the pulled models, which a system install shares among accounts."""


class LicenceCommand(Command):
    """Changes this device's seat, which may be a system install's or a container's."""


class NotInClient(str):
    """Marks text that names a command which a vendor's client lacks. A client leaves it out."""


class Support(str):
    """Marks advice that sends its reader to the vendor, whose support address is then added."""


SUPPORT = Support()


class Hint(str):
    """Advice made of parts. As a string, it is worded for the user of an ordinary install.

    Join it to other text with `Hint(...)`, since an f-string keeps only that plain wording.
    """

    parts: tuple[str, ...]

    def __new__(cls, *parts: str) -> Self:
        hint = super().__new__(cls, "".join(parts))
        hint.parts = tuple(each for part in parts for each in parts_of(part))
        return hint


class Sentences(Hint):
    """A message and its hints, joined. Wording may replace one of them, and keeps the others."""

    texts: tuple[str, ...]
    separator: str


def parts_of(advice: str) -> tuple[str, ...]:
    return advice.parts if isinstance(advice, Hint) else (advice,)


def sentences(*texts: str, separator: str = " ") -> Sentences:
    """Join the texts that are not empty, and keep their marks."""
    kept = tuple(filter(None, texts))
    joined = Sentences(*[part for text in kept for part in (separator, text)][1:])
    joined.texts, joined.separator = kept, separator
    return joined


def run(command: Command, rest: str = ".") -> Hint:
    """Return the commonest hint: "Run `veizik ...`", and the rest of that sentence."""
    return Hint("Run ", command, rest)


def ask_vendor(*parts: str) -> Hint:
    """Return advice that sends its reader to the vendor."""
    return Hint(*parts, SUPPORT)
