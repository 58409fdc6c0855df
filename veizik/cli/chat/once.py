"""Answers one question, or each line of a batch as a question by itself."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from veizik.cli import console
from veizik.cli.chat.plain import plain_output
from veizik.cli.shared.text_input import optional_stdin, read_stdin, stdin_lines
from veizik_base.errors import InputError, MachineError, UsageError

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
    try:
        cut_short = _ask(chat, message, schema, show_answer=not (schema or as_json))
    finally:
        remember()
    text = _checked(chat, schema, cut_short)
    if as_json:
        console.say_json(_record(chat, text, cut_short))
    elif schema:
        _print(text)
    if cut_short:
        console.note(cut_short, "dim")


def answer_each(chat: "Chat", schema: "AnswerSchema | None", as_json: bool) -> int:
    """Print a line of JSON for each line but a blank one. Return the first failure's code."""
    start, code = chat.conversation, 0
    for number, line in enumerate(stdin_lines(), 1):
        if not line.strip():
            continue
        chat.conversation = replace(start, turns=list(start.turns))
        try:
            cut_short = _ask(chat, line.rstrip(), schema, show_answer=False)
            text = _checked(chat, schema, cut_short)
            record = _record(chat, text, cut_short)
        except (UsageError, MachineError) as error:  # The next line may fare better.
            failed = console.failure(type(error)(f"Line {number}: {error.message}", error.hint))
            text, record, code = "null", {"error": error.message}, code or failed
        _print(json.dumps({"line": number, **record}) if as_json else text)
    return code


def _ask(chat: "Chat", message: str, schema: "AnswerSchema | None", *, show_answer: bool) -> str:
    if schema:
        message += f"\n\n{schema.instruction}"
    chat.grow_context_for(message)
    with plain_output(show_answer=show_answer) as listener:
        return chat.ask(message, listener, schema.for_engine if schema else None)


def _checked(chat: "Chat", schema: "AnswerSchema | None", cut_short: str) -> str:
    text = chat.conversation.turns[-1].answer
    return schema.checked(text, cut_short) if schema else text


def _record(chat: "Chat", text: str, cut_short: str) -> dict[str, object]:
    assert chat.stats is not None
    return {
        "model": chat.model.key,
        "text": text,
        "prompt_tokens": chat.stats.reused_tokens + chat.stats.read_tokens,
        "generated_tokens": chat.stats.written_tokens,
        "finish_reason": "length" if cut_short else "stop",
        "timings": chat.timings(),
    }


def _print(text: str) -> None:
    with plain_output() as output:
        output.answer(text)
