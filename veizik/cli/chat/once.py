"""Answers one question, for a script or a quick look."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from veizik.cli import console
from veizik.cli.chat.plain import plain_output
from veizik.cli.shared.text_input import optional_stdin, read_stdin
from veizik_base.errors import InputError, UsageError

if TYPE_CHECKING:
    from veizik.chat.answer_schema import AnswerSchema
    from veizik.chat.session import Chat


def message_for(question: str | None, stdin: bool | None) -> str:
    """Join the question and the piped text. `stdin` is None if neither flag was given."""
    if stdin or question is None:
        piped = read_stdin("input")
    else:
        piped = optional_stdin() if stdin is None else ""
    if message := "\n\n".join(part for part in (question or "", piped.rstrip()) if part.strip()):
        return message
    if question is not None:
        raise UsageError("The question is empty.", "Give it in quotes after the model.")
    raise InputError("The input is empty.", "Pipe a message in, or run this in a terminal.")


def answer_once(
    chat: "Chat",
    message: str,
    schema: "AnswerSchema | None",
    as_json: bool,
    remember: Callable[[], None],
) -> None:
    """Print the answer to stdout, and any thinking to stderr. JSON is printed only when whole."""
    if schema:
        message += f"\n\n{schema.instruction}"
    chat.grow_context_for(message)
    try:
        with plain_output(show_answer=not (schema or as_json)) as listener:
            cut_short = chat.ask(message, listener, schema.for_engine if schema else None)
    finally:
        remember()
    text = chat.conversation.turns[-1].answer
    if schema:
        text = schema.checked(text, cut_short)
    if as_json:
        assert chat.stats is not None
        console.say_json(
            {
                "model": chat.model.key,
                "text": text,
                "prompt_tokens": chat.stats.reused_tokens + chat.stats.read_tokens,
                "generated_tokens": chat.stats.written_tokens,
                "finish_reason": "length" if cut_short else "stop",
                "timings": chat.timings(),
            }
        )
    elif schema:
        with plain_output() as output:
            output.answer(text)
    if cut_short:
        console.note(cut_short, "dim")
