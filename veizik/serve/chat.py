"""Checks a chat request, and prepares it for the engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from veizik.prompt.sampling import penalises_prompt
from veizik.prompt.schemas import SchemaError, Simplifier
from veizik.prompt.thinking import thinking_budget, thinking_fields
from veizik.serve.answer import Answer, AnswerPlan
from veizik.serve.bodies import ChatRequest
from veizik.serve.conversation import Conversation
from veizik.serve.engine import COUNT_CHAT, EngineInfo
from veizik.serve.errors import ApiError, invalid
from veizik.serve.prepared import PreparedRequest
from veizik.serve.replies import ChatReply
from veizik.serve.reply import Reply
from veizik.serve.sampling import sampling, seed, spare_prompt
from veizik.serve.tools import Tools, answer_schema
from veizik.serve.upstream import Json, encode, post


@dataclass(frozen=True)
class Reasoning:
    """The server's --reasoning and --reasoning-budget."""

    default: bool | None = None  # None leaves it to the model
    budget: int | None = None

    def budget_for(self, request: ChatRequest) -> int | None:
        budgets = (self.budget, request.reasoning_budget_tokens)
        return min((budget for budget in budgets if budget is not None), default=None)

    def thinks(self, request: ChatRequest, engine: EngineInfo) -> bool:
        """Decide whether to think: the request comes first, then the server, then the model."""
        if engine.thinks is None or self.budget_for(request) == 0:
            return False
        effort = request.reasoning_effort
        preferences = (
            request.chat_template_kwargs.enable_thinking,
            effort != "none" if effort else None,
            self.default,
            engine.thinks,
        )
        return next(value for value in preferences if value is not None)


@dataclass(frozen=True, kw_only=True)
class _Prompt:
    body: Json  # the part of the engine's request that the chat template reads
    thinking: bool
    has_user: bool
    upper_bound: int  # of its tokens, not counting images
    key: bytes | None  # to remember its length under; None if it has images


async def prepare_chat(
    request: ChatRequest,
    engine: EngineInfo,
    reasoning: Reasoning,
    warn: Callable[[str], None],
    reply: Reply | None = None,
) -> PreparedRequest:
    """`reply` is given if the client speaks another API than chat completions."""
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "it needs logprobs to be true.")
    simplifier = Simplifier()
    tools = Tools.read(request, engine, simplifier)
    if (
        request.tools
        and request.tool_choice.type != "none"
        and engine.tools == "none"
        and not tools.forced
    ):
        warn(
            f"The chat template of {engine.model.key} has no tools, so the model is not told of a "
            'request\'s tools. Send "tool_choice": "required", or serve a Qwen model.'
        )
    schema = None if tools.forced else answer_schema(request, simplifier)
    with _naming(simplifier.fault):
        prepared = await _plan(request, engine, reasoning, tools, schema)
    continues = "continue_final_message" in prepared[0].body
    reply = reply or ChatReply(request, engine, request.alternatives)

    async def answer(index: int, plan: AnswerPlan, key: bytes | None) -> None:
        usage = await Answer(plan, reply, index, seed(request, index)).run()
        if key is not None:
            engine.token_counts.remember(key, usage.prompt)

    async def generate(index: int) -> None:
        with _naming(simplifier.fault):
            try:
                await answer(index, *prepared)
            except ApiError as cause:
                # This is all that the engine says when the schema refuses the text to continue.
                if not (schema and continues and cause.message.endswith("std::exception")):
                    raise
                anew = request.model_copy(update={"continue_final_message": False})
                await answer(index, *await _plan(anew, engine, reasoning, tools, schema))

    return PreparedRequest(reply, request.n, generate)


async def count_chat(request: ChatRequest, engine: EngineInfo, reasoning: Reasoning) -> int:
    """Return the length of a request's prompt in tokens, even if it is past the context."""
    simplifier = Simplifier()
    tools = Tools.read(request, engine, simplifier)
    schema = None if tools.forced else answer_schema(request, simplifier)
    with _naming(simplifier.fault):
        prompt = await _prompt(request, engine, reasoning, tools, schema)
        return await _count(prompt, engine)


@contextmanager
def _naming(fault: SchemaError | None) -> Iterator[None]:
    """If the engine refuses the request, raise a schema's known fault, which names the field."""
    try:
        yield
    except ApiError as cause:
        if fault and cause.code == "invalid_value" and cause.param is None:
            raise invalid(fault.where, fault.reason) from cause
        raise


async def _prompt(
    request: ChatRequest,
    engine: EngineInfo,
    reasoning: Reasoning,
    tools: Tools,
    schema: Json | None,
) -> _Prompt:
    thinking = reasoning.thinks(request, engine)
    conversation = Conversation.read(
        request.messages, engine, tools.instruction() if tools.as_json else ""
    )
    continued = None
    wanted = request.continue_final_message and request.messages[-1].role == "assistant"
    if wanted and not tools.forced:
        continued, thinking = conversation.continue_last(
            engine, thinking=thinking, as_json=bool(schema)
        )
    body = thinking_fields(None if engine.thinks is None else thinking)
    if continued:
        body |= {"continue_final_message": continued, "add_generation_prompt": False}
    if tools.offered and not tools.as_json:
        tools.add_to(body)

    # The simplified tools make the grammar, and are no part of the prompt.
    parts = [encode(part) for part in (body | {"tools": []}, *conversation.messages)]
    engine.check_size("messages", sum(map(len, parts)))
    upper_bound, key = engine.token_counts.upper_bound(parts)
    body["messages"] = conversation.messages
    await conversation.load_images(engine)
    return _Prompt(
        body=body,
        thinking=thinking,
        has_user=any(message.role == "user" for message in request.messages),
        upper_bound=upper_bound,
        key=None if conversation.images else key,
    )


async def _plan(
    request: ChatRequest,
    engine: EngineInfo,
    reasoning: Reasoning,
    tools: Tools,
    schema: Json | None,
) -> tuple[AnswerPlan, bytes | None]:
    """Return how to answer, and the key under which to remember the prompt's length."""
    if request.ignore_eos and (tools.offered or schema):
        raise invalid("ignore_eos", "it can't be used with tools or a response_format.")
    prompt = await _prompt(request, engine, reasoning, tools, schema)
    body, thinking = prompt.body, prompt.thinking
    limit = request.token_limit
    if (
        prompt.key is None
        or not prompt.has_user
        or (thinking and limit is None)
        or not engine.surely_fits(prompt.upper_bound, limit)
    ):
        length = await _count(prompt, engine)
        limit = engine.output_limit("messages", length, limit)
    limit = limit or engine.context

    if thinking:
        budget = reasoning.budget_for(request) or limit
        body["reasoning_budget_tokens"] = min(budget, thinking_budget(limit))
    prose = not (tools.offered or schema)
    body |= sampling(request, engine.model, thinking=thinking, prose=prose)
    if penalises_prompt(body):
        rendered = await post(engine.socket, "/apply-template", body | {"tool_choice": "none"})
        body |= await spare_prompt(body, rendered["prompt"], engine)
    if request.logprobs:
        body["n_probs"] = max(1, request.top_logprobs)

    plan = AnswerPlan(
        engine=engine,
        body=body,
        limit=limit,
        thinking=thinking,
        tools=tools,
        parses_calls=bool(request.tools) or request.tool_choice.type == "none",
        parallel=request.parallel_tool_calls and not tools.only,
        schema=schema,
        stops=request.stop,
    )
    return plan, prompt.key


async def _count(prompt: _Prompt, engine: EngineInfo) -> int:
    try:
        counted = await post(engine.socket, COUNT_CHAT, prompt.body | {"tool_choice": "none"})
    except ApiError as cause:
        if prompt.has_user or cause.status != 400:
            raise
        reason = f"the chat template of {engine.model.key} needs a message with the role 'user'."
        raise invalid("messages", reason) from cause
    return int(counted["input_tokens"])
