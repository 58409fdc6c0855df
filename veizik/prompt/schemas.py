"""Rewrites a JSON schema in the few forms that the engine enforces.

The engine refuses `true` and `false` as schemas, ignores the keywords beside `$ref` and `anyOf`,
and merges `allOf` wrongly. In the result, each schema is one of: {}, a `$ref`, an `anyOf`, an
`enum`, or one type with its rules. It may allow fewer values than the original.
"""

import json
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from veizik.prompt.patterns import MAX_COUNT, CountTooLargeError, engine_pattern, text_pattern

Json = dict[str, Any]

_LOG = logging.getLogger(__name__)
# The engine chains a rule for each optional property, and refuses a chain of over 256 rules.
_MAX_OPTIONAL = 250
_MAX_STEPS = 100_000
_MAX_TUPLE_TAIL = 8
_LONGEST_NAME = 100
_LONGEST_QUOTE = 80
_LARGEST_INTEGER = 10**18
_USUAL_INTEGER = 10**16 - 1  # where the engine's own unbounded integers end
_FORMATS = ("date", "time", "date-time", "uuid", *(f"uuid{n}" for n in range(1, 6)))
_REFERENCE = "#/$defs/"
# Each type's keywords. They choose the type of a schema that names none.
_KEYWORDS = {
    "object": {"properties", "additionalProperties", "required"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "string": {"pattern", "minLength", "maxLength"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
    "integer": set(),
    "boolean": set(),
    "null": set(),
}
_RULES = {"type", "enum", "const", "format", "not", "propertyNames"}.union(*_KEYWORDS.values())
_TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer"}


class SchemaError(ValueError):
    """A fault in a schema. `where` is the path of the field that has it."""

    def __init__(self, where: str, reason: str) -> None:
        super().__init__(f"{where}: {reason}")
        self.where, self.reason = where, reason


class RawSchema(dict[str, Any]):
    """A schema that has no simple form, and goes to the engine as the client wrote it."""


@dataclass(frozen=True)
class _Part:
    """A piece of the client's schema, and the field that holds it."""

    value: Any
    where: str

    def __getitem__(self, key: str | int) -> "_Part":
        step = f"[{key}]" if isinstance(key, int) else f".{key[:40]}"
        return _Part(self.value[key], self.where + step)

    def entries(self) -> list["_Part"]:
        return [self[place] for place in range(len(self.expect(list, "a list")))]

    def expect(self, kind: Any, name: str) -> Any:
        if not isinstance(self.value, kind):
            raise self.error(f"it must be {name}.")
        return self.value

    def error(self, message: str) -> SchemaError:
        return SchemaError(self.where, message)


class Simplifier:
    """Simplifies the schemas of one request, which share one grammar and one limit on work.

    Its private methods take parts that must all hold, and return None if no value can fit them.
    """

    def __init__(self) -> None:
        self.fault: SchemaError | None = None  # why the first RawSchema has no simple form
        self._steps = 0
        self._numbers = 0
        self._root = _Part({}, "")
        self._names: dict[tuple[int, ...], str] = {}
        self._definitions: dict[str, Json | None] = {}

    def simplify(self, schema: Json, where: str, *, as_xml: bool = False) -> Json:
        """Return the simple form, with its `$defs`, or else a RawSchema.

        `as_xml` is for a tool's parameters, of which any number may be optional.
        """
        self._root, self._names, self._definitions = _Part(schema, where), {}, {}
        try:
            return self._simplify_root(as_xml=as_xml)
        except SchemaError as fault:
            # The engine overlooks many faults, and clients rely on that.
            _LOG.debug("A schema goes to the engine as it was written. %s", fault)
            self.fault = self.fault or fault
        name = self._define({})
        moved = _with_root(schema, _REFERENCE + name)
        return RawSchema(moved | {"$defs": {name: moved}})

    def _simplify_root(self, *, as_xml: bool) -> Json:
        """Return the simple form. Raise SchemaError if there is none."""
        try:
            simple = self._build(list(self._flatten([self._root], ())), unlimited=as_xml)
        except RecursionError:
            raise self._root.error("its references are nested too deeply.") from None
        if simple is None:
            raise self._root.error("no value can fit this schema.")
        # A cycle may refer to a definition before it proves impossible, so its name must exist.
        definitions = {
            n: {"type": "null"} if d is None else d for n, d in self._definitions.items()
        }
        return simple | {"$defs": definitions}

    def _schema(self, parts: list[_Part]) -> Json | None:
        """Simplify a nested schema. One with a reference becomes a definition, so cycles end."""
        flat = list(self._flatten(parts, ()))
        if not any(_refers(part.value) for part in parts):
            return self._build(flat)
        key = tuple(sorted({id(part.value) for part in flat}))
        if (name := self._names.get(key)) is None:
            name = self._names[key] = self._define({})
            self._definitions[name] = self._build(flat)
        return None if self._definitions[name] is None else {"$ref": _REFERENCE + name}

    def _spend(self, steps: int) -> None:
        """Count work. Merging alternatives can make a small schema very large."""
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise self._root.error(
                f"a request's schemas may have at most {_MAX_STEPS:,} parts, once they are merged."
            )

    def _define(self, schema: Json) -> str:
        # The engine names a rule after its reference, so the names differ across all the tools.
        self._numbers += 1
        self._definitions[name := f"d{self._numbers}"] = schema
        return name

    def _flatten(self, parts: list[_Part], trail: tuple[int, ...]) -> Iterator[_Part]:
        """Follow `$ref` and `allOf`. Yield schemas that have rules, and lists of alternatives."""
        for part in parts:
            self._spend(1)
            if isinstance(part.value, bool):
                yield from () if part.value else (part,)
                continue
            schema = part.expect(dict, "a schema: an object, true or false")
            if id(schema) in trail:
                raise part.error("the model can't take a $ref that leads only to itself.")
            if not _RULES.isdisjoint(schema):
                yield part
            inner = [self._resolve(part["$ref"])] if "$ref" in schema else []
            inner += part["allOf"].entries() if "allOf" in schema else []
            yield from self._flatten(inner, (*trail, id(schema)))
            for choice in _each([part], "anyOf") + _each([part], "oneOf"):
                choice.expect(list, "a list")
                yield choice

    def _resolve(self, reference: _Part) -> _Part:
        text, target = reference.expect(str, "a string"), self._root
        start, *steps = unquote(text).split("/")
        try:
            if start != "#":
                raise KeyError(start)
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target.value, list) else name]
        except (LookupError, TypeError, ValueError):
            reason = f"{_quoted(text)} is not a path within this schema, such as '#/$defs/Name'."
            raise reference.error(reason) from None
        return target

    def _build(
        self, flat: list[_Part], chosen: tuple[int, ...] = (), *, unlimited: bool = False
    ) -> Json | None:
        """`chosen` has the lists already chosen from. An alternative may extend its parent."""
        flat = list({id(p.value): p for p in flat if id(p.value) not in chosen}.values())
        if choice := next((part for part in flat if isinstance(part.value, list)), None):
            rest = [part for part in flat if part is not choice]
            if not rest:
                return _any_of([self._schema([option]) for option in choice.entries()])
            self._spend(len(rest) * len(choice.value))
            merged = ([*rest, *self._flatten([option], ())] for option in choice.entries())
            chosen += (id(choice.value),)
            return _any_of([self._build(each, chosen, unlimited=unlimited) for each in merged])
        if any(p.value is False or p.value.get("not", False) in ({}, True) for p in flat):
            return None
        types = _types(flat)
        if (values := _values(flat)) is not None:
            self._spend(len(values) // 10)
            fitting = [value for value in values if types is None or _is_one_of(value, types)]
            if not fitting and len(flat) == 1:
                fitting = values  # The type beside them is a common slip, as "integer" beside "1".
            return {"enum": fitting} if fitting else None
        if types is None:
            types = [k for k, words in _KEYWORDS.items() if any(words & set(p.value) for p in flat)]
            types = types or ["string"] * any(p.value in _FORMATS for p in _each(flat, "format"))
            if not types:
                return {}
        return _any_of([self._typed(name, flat, unlimited=unlimited) for name in types])

    def _typed(self, name: str, parts: list[_Part], *, unlimited: bool) -> Json | None:
        if name == "object":
            return self._object(parts, unlimited=unlimited)
        if name == "array":
            return self._array(parts)
        if name == "string":
            self._spend(sum(len(str(part.value)) for part in _each(parts, "pattern")) // 2)
            return _string(parts)
        return _integer(parts) if name == "integer" else {"type": name}

    def _object(self, parts: list[_Part], *, unlimited: bool) -> Json | None:
        listed = [n for part in _each(parts, "properties") for n in part.expect(dict, "an object")]
        required = dict.fromkeys(
            name for part in _each(parts, "required") for name in _strings(part.value)
        )
        keys = _values(
            [p for p in self._flatten(_each(parts, "propertyNames"), ()) if type(p.value) is dict]
        )
        properties = {}
        for name in dict.fromkeys([*listed, *required, *_strings(keys)]):
            self._spend(len(parts))
            rules = [rule for part in parts for rule in _property_rules(part, name)]
            if (simple := self._schema(rules)) is not None:
                properties[name] = simple
            elif name in required:
                return None
        optional = len(properties) - len(required)
        if optional > _MAX_OPTIONAL and not unlimited:
            raise parts[0].error(
                f"it has {optional:,} optional properties, and the limit is {_MAX_OPTIONAL}. "
                "Require more of them, or group them in nested objects."
            )
        others = _each(parts, "additionalProperties")
        # Unlisted keys need the schema's own word, if it lists any. The engine also writes the
        # letters of the listed names into nested character classes, unescaped.
        closed = keys is not None or (_each(parts, "properties") and not others)
        closed = closed or any(
            len(n) > _LONGEST_NAME or set(n) & set('[]^-\\"') for n in properties
        )
        extra = None if closed else self._schema(others)
        return {
            "type": "object",
            "properties": properties,
            "required": list(required),
            "additionalProperties": False if extra is None else extra,
        }

    def _array(self, parts: list[_Part]) -> Json | None:
        fewest, most = _counts(parts, "minItems", "maxItems")
        shapes = [_item_rules(part) for part in parts]
        tails = [rule for _, tail in shapes for rule in tail]
        head = []
        for place in range(max(len(first) for first, _ in shapes)):
            rules = [rule for first, tail in shapes for rule in first[place : place + 1] or tail]
            if place == most or (simple := self._schema(rules)) is None:
                most = place
                break
            head.append(simple)
        item = self._schema(tails)
        if item is None and (most is None or most > len(head)):
            most = len(head)
        if most is not None and fewest > most:
            return None
        if not head:
            if most == MAX_COUNT and not fewest:
                most -= 1  # The engine counts the empty array as one more repeat.
            limit = {} if most is None or most > MAX_COUNT else {"maxItems": most}
            return {"type": "array", "items": item or {}, "minItems": fewest, **limit}
        # The engine's tuples have one length, so each length is an alternative.
        least = max(0, fewest - len(head))
        longest = least + _MAX_TUPLE_TAIL * bool(tails)
        longest = longest if most is None else min(longest, most - len(head))
        if longest:
            *head, item = ({"$ref": _REFERENCE + self._define(s or {})} for s in (*head, item))
            self._spend((longest - least + 1) * (len(head) + longest))
        counts = range(least, longest + 1)
        return _any_of([{"type": "array", "prefixItems": head + [item] * n} for n in counts])


def alternatives(schema: Json, definitions: Json) -> list[Json]:
    """Return what a simple schema allows, with its outer `anyOf` and `$ref` followed."""
    found, waiting, seen = [], [schema], set()
    for each in waiting:
        if "anyOf" in each:
            waiting += each["anyOf"]
        elif "$ref" not in each:
            found.append(each)
        elif each["$ref"] not in seen:
            seen.add(each["$ref"])
            waiting.append(definitions[each["$ref"].removeprefix(_REFERENCE)])
    return found


def _with_root(value: Any, root: str) -> Any:
    """Return a copy of a schema whose references start from `root`."""
    if isinstance(value, list):
        return [_with_root(item, root) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: _with_root(item, root) for key, item in value.items()}
    if isinstance(reference := copy.get("$ref"), str) and reference.startswith("#"):
        copy["$ref"] = root + reference[1:]
    return copy


def _quoted(text: str) -> str:
    return repr(text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}...")


def _any_of(schemas: list[Json | None]) -> Json | None:
    possible = [schema for schema in schemas if schema is not None]
    return {"anyOf": possible} if len(possible) > 1 else next(iter(possible), None)


def _each(parts: list[_Part], keyword: str) -> list[_Part]:
    return [part[keyword] for part in parts if keyword in part.value]


def _strings(value: Any) -> list[str]:
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


def _refers(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    inner = (schema.get(keyword) for keyword in ("allOf", "anyOf", "oneOf"))
    return "$ref" in schema or any(isinstance(s, list) and any(map(_refers, s)) for s in inner)


def _types(parts: list[_Part]) -> list[str] | None:
    """Return the types that every part allows, or None if no part names any."""
    if not (given := _each(parts, "type")):
        return None
    allowed = list(_KEYWORDS)
    for part in given:
        names = part.value if isinstance(part.value, list) else [part.value]
        for name in names:
            if not isinstance(name, str) or name not in _KEYWORDS:
                raise part.error(f"{_quoted(str(name))} is not one of {', '.join(_KEYWORDS)}.")
        names = [*names, "integer"] if "number" in names else names
        allowed = [name for name in allowed if name in names]
    return [name for name in allowed if name != "integer" or "number" not in allowed]


def _is_one_of(value: Any, types: list[str]) -> bool:
    name = "null" if value is None else _TYPE_NAMES.get(type(value), "number")
    if name in ("integer", "number"):
        return "number" in types or ("integer" in types and value == int(value))
    return name in types


def _values(parts: list[_Part]) -> list[Any] | None:
    """Return the values that every `enum` and `const` allows, or None if there is neither."""
    lists = [[part.value] for part in _each(parts, "const")]
    lists += [part.expect(list, "a list") for part in _each(parts, "enum")]
    if not lists:
        return None
    others = [{json.dumps(value, sort_keys=True) for value in values} for values in lists[1:]]
    return [v for v in lists[0] if all(json.dumps(v, sort_keys=True) in each for each in others)]


def _property_rules(part: _Part, name: str) -> list[_Part]:
    if name in part.value.get("properties", ()):
        return [part["properties"][name]]
    return [] if "patternProperties" in part.value else _each([part], "additionalProperties")


def _item_rules(part: _Part) -> tuple[list[_Part], list[_Part]]:
    """Return the schemas of an array's first items, and any schema for the rest."""
    older = isinstance(part.value.get("items"), list)
    first, rest = ("items", "additionalItems") if older else ("prefixItems", "items")
    return part[first].entries() if first in part.value else [], _each([part], rest)


def _counts(parts: list[_Part], minimum: str, maximum: str) -> tuple[int, int | None]:
    for part in _each(parts, minimum) + _each(parts, maximum):
        if part.expect(int | float, "a number") < 0:
            raise part.error("it must not be negative.")
    for part in _each(parts, minimum):
        if part.value > MAX_COUNT:
            raise part.error(f"the limit is {MAX_COUNT:,}. Lower it, or leave it out.")
    lowest = max((int(part.value) for part in _each(parts, minimum)), default=0)
    return lowest, min((int(part.value) for part in _each(parts, maximum)), default=None)


def _string(parts: list[_Part]) -> Json | None:
    shortest, longest = _counts(parts, "minLength", "maxLength")
    if longest is not None and shortest > longest:
        return None
    for part in _each(parts, "pattern"):
        try:
            if pattern := engine_pattern(part.expect(str, "a string"), shortest, longest):
                return {"type": "string", "pattern": pattern}
        except CountTooLargeError:
            raise part.error(f"the limit for a repeat's minimum is {MAX_COUNT:,}.") from None
    for part in _each(parts, "format"):
        if part.value in _FORMATS:
            return {"type": "string", "format": part.value}
    if shortest or longest is not None:
        # The engine's own lengths count an escaped surrogate pair as two characters.
        return {"type": "string", "pattern": text_pattern(shortest, longest)}
    return {"type": "string"}


def _integer(parts: list[_Part]) -> Json | None:
    def bounds(keyword: str, sign: int) -> Iterator[int]:
        """Yield each lower bound of the integer times `sign`."""
        exclusive = f"exclusive{keyword.title()}"
        for part in parts:
            for key in (keyword, exclusive):
                if key in part.value and not isinstance(part.value[key], bool):
                    bound = sign * part[key].expect(int | float, "a number")
                    # In OpenAPI 3.0, the exclusive keyword is a switch on the other one.
                    strict = key == exclusive or part.value.get(exclusive) is True
                    yield math.floor(bound) + 1 if strict else math.ceil(bound)

    lows, highs = list(bounds("minimum", 1)), [-bound for bound in bounds("maximum", -1)]
    if not (lows or highs):
        return {"type": "integer"}
    # With one bound alone, the engine lets 10 pass a minimum of 100, and writes leading zeros.
    reach = _USUAL_INTEGER if all(abs(n) < _USUAL_INTEGER for n in lows + highs) else math.inf
    low = max(max(lows, default=-reach), -_LARGEST_INTEGER)
    high = min(min(highs, default=reach), _LARGEST_INTEGER)
    return {"type": "integer", "minimum": low, "maximum": high} if low <= high else None
