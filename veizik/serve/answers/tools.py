"""The tools that an answer may call, and the JSON schemas that constrain it."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from veizik.engine.protocol import Json
from veizik.prompt.schemas import RawSchema, Simplifier, alternatives
from veizik.serve.answers.bodies import ChatRequest, Function
from veizik.serve.answers.conversation import escape_json
from veizik.serve.engine import EngineInfo
from veizik.serve.errors import invalid, quoted, required


@dataclass(frozen=True)
class Tools:
    offered: dict[str, Json]  # each function that the model may call, by name
    schemas: dict[str, Json]  # the parameters of each, simplified for the engine
    # The prompt lists these whatever the tool_choice, so that changing it keeps the cache.
    listed: list[Json] = field(default_factory=list)
    forced: bool = False  # the answer must be a call
    only: str = ""  # the one function that it must call
    as_json: bool = False  # the call is generated as JSON that follows `call_schema`

    @classmethod
    def read(cls, request: ChatRequest, engine: EngineInfo, simplifier: Simplifier) -> Tools:
        given = {tool.function.name: tool.function for tool in request.tools}
        if len(given) < len(request.tools):
            raise invalid("tools", "two tools have the same name.")
        listed = [
            escape_json(_function(given[name]), engine.escape)
            for name in sorted(given)
            if engine.tools != "none" and not given[name].defer_loading
        ]
        choice = request.tool_choice
        mode: str = choice.type
        named: list[str] = []
        if choice.type == "function":
            named = [required(choice.function, "tool_choice.function").name]
        elif choice.type == "allowed_tools":
            allowed = required(choice.allowed_tools, "tool_choice.allowed_tools")
            mode, named = allowed.mode, [tool.function.name for tool in allowed.tools]
        for name in named:
            if name not in given:
                raise invalid("tool_choice", f"there is no tool {quoted(name)} in tools.")
        if choice.type == "allowed_tools":
            given = {name: given[name] for name in named}
        forced = mode in ("required", "function")
        if forced and not given:
            raise invalid("tool_choice", "a call is required, but there are no tools.")
        last = request.messages[-1].role
        if mode == "none":
            # A model that is told of tools and barred from them tries to write calls as text.
            # That is worth stopping only to keep the cache of a conversation that has used them.
            used = engine.tools == "xml" and any(m.tool_calls for m in request.messages)
            return cls({}, {}, listed if used and last != "assistant" else [])
        if engine.tools == "none" and not forced:
            if given and last != "tool":  # After a forced call, it can answer from the result.
                reason = (
                    f"the chat template of {engine.model.key} has no tools. Choose a model for "
                    "which `veizik show` lists tools, leave them out, or force a call."
                )
                raise invalid("tools", reason, "tools_not_supported")
            return cls({}, {})
        only = named[0] if mode == "function" else ""
        places = {tool.function.name: place for place, tool in enumerate(request.tools)}
        offered = {name: _function(tool) for name, tool in given.items()}

        def simplified(name: str, *, as_xml: bool) -> Json:
            where = f"tools[{places[name]}].function.parameters"
            # Arguments are an object, whether or not the schema says so.
            schema = {"type": "object"} | offered[name]["parameters"]
            return simplifier.simplify(schema, where, as_xml=as_xml)

        xml = engine.tools == "xml"
        schemas = {name: simplified(name, as_xml=xml) for name in offered}
        exact = [only] if only else [name for name, tool in given.items() if tool.strict]
        as_json = forced and not (xml and all(_xml_enforces(schemas[name]) for name in exact))
        if as_json:
            offered = {only: offered[only]} if only else offered
            schemas = {n: simplified(n, as_xml=False) if xml else schemas[n] for n in offered}
        return cls(offered, schemas, listed, forced, only, as_json)

    def add_to(self, body: Json) -> None:
        """Add the tools to the engine's request.

        The engine makes its grammar from `tools`, and gives the template the same unless the
        template's own arguments have some. So the model reads the schemas as the client wrote them.
        """
        if self.offered and not self.as_json:
            body["tools"] = [
                {"type": "function", "function": {"name": name, "parameters": _one_object(schema)}}
                for name, schema in self.schemas.items()
            ]
        if self.listed:
            shown = [{"type": "function", "function": function} for function in self.listed]
            body.setdefault("chat_template_kwargs", {})["tools"] = shown

    def call_schema(self) -> Json:
        calls = [
            {"properties": {"name": {"const": name}, "arguments": schema}}
            for name, schema in self.schemas.items()
        ]
        return {
            "anyOf": [call | {"required": ["name", "arguments"]} for call in calls],
            "$defs": {n: d for schema in self.schemas.values() for n, d in schema["$defs"].items()},
        }

    def instruction(self) -> str:
        """Return what the model must be told of this answer, beyond the list of tools."""
        if not self.as_json:
            return "Answer without calling a tool." if self.listed and not self.offered else ""
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in self.offered.values())
        return f'Call one of these functions, as JSON with "name" and "arguments":\n{listed}'


def answer_schema(request: ChatRequest) -> tuple[Json | None, str]:
    """Return any schema that the answer must follow, and the field that holds it."""
    wanted = request.response_format
    if wanted.type == "text":
        return None, ""
    if wanted.type == "json_schema" and not (wanted.json_schema or wanted.schema_):
        raise invalid("response_format.json_schema", "field required.")
    where = "response_format.json_schema.schema" if wanted.json_schema else "response_format.schema"
    return (wanted.json_schema or wanted).schema_ or {"type": "object"}, where


def _function(function: Function) -> Json:
    parameters = function.parameters or {"type": "object", "properties": {}}
    return {"name": function.name, "description": function.description, "parameters": parameters}


def _xml_enforces(schema: Json) -> bool:
    """Return True if Qwen's XML calls keep to the schema.

    They have only listed parameters, and one that may be a string takes any text.
    """
    if isinstance(schema, RawSchema) or "properties" not in schema:
        return False
    if not schema["properties"] and schema["additionalProperties"] not in (False, {}):
        return False
    for parameter in schema["properties"].values():
        options = alternatives(parameter, schema["$defs"])
        free = {} in options or {"type": "string"} in options
        if not free and any(map(_may_be_string, options)):
            return False
    return True


def _may_be_string(schema: Json) -> bool:
    values = schema.get("enum", ())
    return schema.get("type") == "string" or any(isinstance(value, str) for value in values)


def _one_object(schema: Json) -> Json:
    """Merge alternative sets of parameters, since the engine would allow no parameter at all."""
    if isinstance(schema, RawSchema) or "properties" in schema:
        return schema
    objects = [each for each in alternatives(schema, schema["$defs"]) if "properties" in each]
    if not objects:
        return schema
    options: dict[str, list[Json]] = {}
    for each in objects:
        for name, parameter in each["properties"].items():
            options.setdefault(name, []).append(parameter)
    return {
        "properties": {name: {"anyOf": found} for name, found in options.items()},
        "required": [name for name in options if all(name in each["required"] for each in objects)],
        "$defs": schema["$defs"],
    }
