"""Checks a chat request, and prepares it for the engine."""

from collections.abc import Iterator
from contextlib import contextmanager

from veizik.engine.protocol import encode
from veizik.model.templates import require_template
from veizik.prompt.sampling import penalises_prompt
from veizik.prompt.schemas import Simplifier
from veizik.prompt.thinking import thinking_budget, thinking_fields
from veizik.serve.answers.answer import Answer, AnswerPlan
from veizik.serve.answers.bodies import ChatRequest
from veizik.serve.answers.conversation import Conversation
from veizik.serve.answers.reply import Generate, Reply
from veizik.serve.answers.sampling import sampling, seed, spare_prompt, with_defaults
from veizik.serve.answers.tools import Tools, answer_schema
from veizik.serve.engine import EngineInfo
from veizik.serve.errors import ApiError, invalid
from veizik_base.errors import UsageError


async def prepare_chat(request: ChatRequest, engine: EngineInfo, reply: Reply) -> Generate:
    request, engine = with_defaults(request, engine)
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "it needs logprobs to be true.")
    prompt = _Prompt(request, engine)
    with prompt.naming_schema_faults():
        plan = await prompt.plan()

    async def generate(index: int) -> None:
        with prompt.naming_schema_faults():
            try:
                await prompt.answer(plan, reply, index)
            except ApiError as cause:
                # This is all that the engine says when the schema refuses the text to continue.
                refused = prompt.schema and cause.message.endswith("std::exception")
                if not (refused and prompt.continues):
                    raise
                anew = _Prompt(request.model_copy(update={"continue_final_message": False}), engine)
                await anew.answer(await anew.plan(), reply, index)

    return generate


async def count_chat(request: ChatRequest, engine: EngineInfo) -> int:
    """Return the length of a request's prompt in tokens, even if it is past the context."""
    prompt = _Prompt(request, engine)
    await prompt.conversation.load_images()
    with prompt.naming_schema_faults():
        return await prompt.count()


class _Prompt:
    """What the chat template is given for a request. Making it checks the tools and messages."""

    def __init__(self, request: ChatRequest, engine: EngineInfo) -> None:
        self._request, self._engine, self._simplifier = request, engine, Simplifier()
        try:
            require_template(engine.model, engine.weights.header)
        except UsageError as cause:
            raise invalid("model", f"{cause.message} {cause.hint}") from None
        self.tools = tools = Tools.read(request, engine, self._simplifier)
        self._wanted, where = (None, "") if tools.forced else answer_schema(request)
        self.schema = self._wanted and self._simplifier.simplify(self._wanted, where)
        budgets = (engine.max_thinking, request.reasoning_budget_tokens)
        self._budget = min((budget for budget in budgets if budget is not None), default=None)
        thinking = self._budget != 0 and _thinks(request, engine)
        self.conversation = conversation = Conversation(request, engine, tools.instruction())
        self._has_user = any(message["role"] == "user" for message in conversation.messages)
        self.continues = None
        last = request.messages[-1]
        wanted = request.continue_final_message and last.role == "assistant"
        if wanted and not (last.tool_calls or tools.forced):
            self.continues, thinking = conversation.continue_last(
                thinking=thinking, as_json=bool(self.schema)
            )
        self._thinking = thinking
        self._body = body = thinking_fields(None if engine.thinks is None else thinking)
        if self.continues:
            body |= {"continue_final_message": self.continues, "add_generation_prompt": False}
        tools.add_to(body)
        # The simplified tools make the grammar, and are no part of the prompt.
        parts = [encode(part) for part in (body | {"tools": []}, *conversation.messages)]
        self._size = sum(map(len, parts))
        # These leave out the images.
        self._upper_bound, self._key = engine.token_counts.upper_bound(engine.caller, parts)
        body["messages"] = conversation.messages

    async def plan(self) -> AnswerPlan:
        request, engine, tools, thinking = self._request, self._engine, self.tools, self._thinking
        engine.check_size("messages", self._size)
        prose = not (tools.offered or self.schema)
        if request.ignore_eos and not prose:
            raise invalid("ignore_eos", "it can't be used with tools or a response_format.")
        await self.conversation.load_images()
        limit = request.token_limit
        if (
            self.conversation.images
            or not self._has_user
            or (thinking and limit is None)
            or not engine.surely_fits(self._upper_bound, limit)
        ):
            limit = engine.output_limit("messages", await self.count(), limit)
        limit = limit or engine.context

        body = self._body | sampling(request, engine.model, thinking=thinking, prose=prose)
        if thinking:
            body["reasoning_budget_tokens"] = min(self._budget or limit, thinking_budget(limit))
        if penalises_prompt(body):
            rendered = await engine.post("/apply-template", body | {"tool_choice": "none"})
            body |= await spare_prompt(body, rendered["prompt"], engine)
        if request.logprobs:
            body["n_probs"] = max(1, request.top_logprobs)
        return AnswerPlan(
            engine=engine,
            body=body,
            limit=limit,
            thinking=thinking,
            tools=tools,
            parses_calls=bool(request.tools) or request.tool_choice.type == "none",
            parallel=request.parallel_tool_calls and not tools.only,
            schema=self.schema,
            whole_schema=self._wanted,
            stops=request.stop,
        )

    async def answer(self, plan: AnswerPlan, reply: Reply, index: int) -> None:
        usage = await Answer(plan, reply, index, seed(self._request, index)).run()
        if not self.conversation.images:
            self._engine.token_counts.remember(self._key, usage.prompt)

    async def count(self) -> int:
        engine = self._engine
        try:
            return await engine.count(self._body | {"tool_choice": "none"}, self._size)
        except ApiError as cause:
            if self._has_user or cause.status != 400:
                raise
            needs = f"the chat template of {engine.model.key} needs a message with the role 'user'."
            raise invalid("messages", needs) from cause

    @contextmanager
    def naming_schema_faults(self) -> Iterator[None]:
        """If the engine rejects the request, raise a schema's known fault, which has its field."""
        try:
            yield
        except ApiError as cause:
            fault = self._simplifier.fault
            if fault and cause.code == "invalid_value" and cause.param is None:
                raise invalid(fault.where, fault.reason) from cause
            raise


def _thinks(request: ChatRequest, engine: EngineInfo) -> bool:
    """Decide whether to think. The request comes before the default of the server and the model."""
    if engine.thinks is None:
        return False
    if (switch := request.chat_template_kwargs.enable_thinking) is not None:
        return switch
    return request.reasoning_effort != "none" if request.reasoning_effort else engine.thinks
