"""Defines `veizik chat`, which answers one question or holds a conversation."""

import math
import sys
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Annotated, Literal

import typer

from veizik.cli import console
from veizik.cli.chat.once import answer_each, answer_once, message_for
from veizik.cli.chat.plain import status_if_slow
from veizik.cli.shared.options import (
    GpuOption,
    ModeOption,
    ThreadsOption,
    WeightsOption,
    model_names,
)
from veizik.cli.shared.text_input import argument_text
from veizik.model.context import CHAT_CONTEXT
from veizik.site import Site
from veizik_base.errors import UsageError, VeizikError
from veizik_base.files import user_path

_SEE_HELP = "See `veizik chat --help`."


def chat(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL",
            help="A name from `veizik models`, or an alias. --continue needs none.",
            autocompletion=model_names,
        ),
    ] = None,
    question: Annotated[
        str | None, typer.Argument(help="Answer this once. Piped input is added to it.")
    ] = None,
    system: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The system message: instructions for the model."),
    ] = None,
    reasoning: Annotated[
        Literal["on", "off", "auto"],
        typer.Option(help="Think before answering. auto is the model's default."),
    ] = "auto",
    load: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="Continue a saved conversation.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--continue", "-c", help="Continue the last conversation.")
    ] = False,
    no_save: Annotated[
        bool, typer.Option("--no-save", help="Keep nothing of this chat on disk.")
    ] = False,
    schema: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", readable=False, help="Answer once, in JSON that follows this schema."
        ),
    ] = None,
    as_json: console.JsonFlag = False,
    stdin: Annotated[
        bool | None,
        typer.Option(
            "--stdin/--no-stdin",
            help="Add standard input to the question, or don't. Default: if it is piped in.",
        ),
    ] = None,
    lines: Annotated[
        bool,
        typer.Option(
            "--lines",
            help="Take each piped line as if it were typed. With --json or --schema, answer each "
            "line by itself.",
        ),
    ] = False,
    mode: ModeOption = None,
    weights: WeightsOption = None,
    context: Annotated[
        int | None,
        typer.Option(min=64, help=f"Tokens of context. Default: {CHAT_CONTEXT}, if that fits."),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, max=1 << 30, help="The most tokens for each answer.")
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(
            min=0, max=100, help="Higher is more varied; 0 is greedy. Default: the model's own."
        ),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=(1 << 31) - 1, help="Make the answers repeatable.")
    ] = None,
    threads: ThreadsOption = None,
    gpu: GpuOption = None,
) -> None:
    """Ask a model one question, or talk with it. Type /help in a conversation for the commands.

    With a question or piped input, the answer alone goes to stdout.

    Example: `cat notes.txt | veizik chat smollm2_135m "Summarise this:"`
    """
    from veizik.chat import saved
    from veizik.chat.conversation import Conversation
    from veizik.chat.models import means_a_model
    from veizik.chat.options import ChatOptions
    from veizik.chat.session import Chat

    site = Site.locate()
    if resume and model and question is None and not means_a_model(site, model):
        model, question = None, model
    interactive = question is None and not stdin and sys.stdin.isatty()
    for wrong, message in (
        (model is None and not resume, "There is no model. `veizik models` lists them."),
        (temperature is not None and math.isnan(temperature), "--temperature is not a number."),
        (resume and load, "Give --continue or --load, not both."),
        (lines and question is not None, "Give a question or --lines, not both."),
        (stdin is False and question is None, "--no-stdin needs a question."),
        ((as_json or schema) and interactive, "--json and --schema need a question or a pipe."),
    ):
        if wrong:
            raise UsageError(message, _SEE_HELP)
    question = question and argument_text(question, "question")
    answer_schema = None
    if schema:
        from veizik.chat.answer_schema import AnswerSchema

        answer_schema = AnswerSchema(user_path(schema))
    options = ChatOptions(
        weights=weights,
        mode=mode,
        context=context,
        threads=threads,
        gpu=gpu,
        thinking={"on": True, "off": False}.get(reasoning),
        sampling={"temperature": temperature},
        seed=seed,
        max_tokens=max_tokens,
        interactive=interactive,
        save=not no_save,
    )
    file = saved.ChatFile(site)
    conversation, last_model, typed = Conversation(), "", interactive
    if load:
        conversation = file.load(load)
    elif resume:
        last = saved.load_last(site, prefer_typed=interactive)
        conversation, last_model, typed = last.conversation, last.model, typed or last.typed
        options = options.keeping(last.settings, same_model=model in (None, last_model))
    name = last_model if model is None else model
    with nullcontext() if interactive else status_if_slow(f"Loading {name}…"):
        session = Chat(site, name, options, conversation, console.REPORTER)
    with closing(session):
        if system is not None:
            conversation.system = system
        elif not (load or resume):
            conversation.system = session.default_system

        def remember() -> None:
            try:
                if session.conversation.turns and not no_save:
                    last = saved.LastChat(
                        session.conversation, session.name, session.options.changed, typed
                    )
                    saved.save_last(site, last)
            except VeizikError as error:
                console.warn(f"--continue won't have this answer. {error.message}")

        if not (interactive or lines):
            answer_once(session, message_for(question, stdin), answer_schema, as_json, remember)
            return
        if as_json or schema:
            raise typer.Exit(answer_each(session, answer_schema, as_json))
        from veizik.cli.chat.loop import Loop
        from veizik.cli.chat.slash_commands import Commands, describe

        commands = Commands(site, session, file)
        loop = Loop(session, commands, remember)
        if not interactive:
            loop.read_piped()
            return
        console.note(f"{describe(session)} Type /help for help.", "dim")
        if load or resume:
            session.grow_context_for("")
            commands.recall()
        loop.read_typed(site, save=not no_save)
