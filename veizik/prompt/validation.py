"""Validates a finished answer against all of its schema, since the engine enforces only part."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from fractions import Fraction
from functools import partial
from typing import Any

import jsonschema
import regex
from referencing import Registry
from referencing.exceptions import Unresolvable

_MAX_SECONDS = 5
_LONGEST_REASON = 300
# For a schema that does not name its draft. Older ones write tuples and bounds in other ways.
_DRAFTS = (jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator)
# What jsonschema raises on meeting a rule that is not well formed.
_MALFORMED = (
    TypeError,
    AttributeError,
    ArithmeticError,
    ValueError,
    regex.error,
    jsonschema.exceptions.UnknownType,
    Unresolvable,
)
_FORMATS = jsonschema.FormatChecker()


@_FORMATS.checks("date-time", raises=ValueError)  # type: ignore[untyped-decorator]
def _is_date_time(value: object) -> bool:
    return not isinstance(value, str) or bool(datetime.fromisoformat(value.upper()).tzinfo)


class Validator:
    """A malformed rule is passed over, as the engine passes over it, and the rest still hold."""

    def __init__(self, schema: dict[str, Any]) -> None:
        named = isinstance(schema.get("$schema"), str) and jsonschema.validators.validator_for(
            schema, default=None
        )
        drafts = [named] if named else _DRAFTS
        self.fault = ""  # what is wrong with the schema itself
        # With `$schema`, a reference to the root would bring back jsonschema's own rules.
        self._schema = {key: rule for key, rule in schema.items() if key != "$schema"}
        self._draft = drafts[0]
        for draft in drafts:
            try:
                draft.check_schema(schema, format_checker=None)
            except jsonschema.SchemaError as fault:
                self.fault = self.fault or _describe(fault)
            else:
                self._draft, self.fault = draft, ""
                break

    def breach(self, value: object) -> str:
        """Return how `value` breaks the schema, or "" if it does not."""
        deadline = time.monotonic() + _MAX_SECONDS
        rules = {
            name: partial(_apply, r, name, deadline) for name, r in self._draft.VALIDATORS.items()
        }
        # With a registry of its own, the validator downloads no reference.
        validator = jsonschema.validators.extend(self._draft, rules)(
            self._schema, registry=Registry(), format_checker=_FORMATS
        )
        try:
            error = next(validator.iter_errors(value), None)
        except (TimeoutError, RecursionError):
            return "the schema is too complex to check. Simplify its patterns and references."
        return _describe(error) if error else ""


def _apply(
    usual: Callable[..., Any],
    keyword: str,
    deadline: float,
    validator: Any,
    rule: Any,
    value: Any,
    schema: dict[str, Any],
) -> Iterator[jsonschema.ValidationError]:
    """Apply one keyword. Unlike `re`, `regex` reads JavaScript's patterns, and can be stopped."""
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    matches = partial(regex.search, timeout=seconds, concurrent=True)
    with suppress(*_MALFORMED):
        if keyword == "pattern":
            if isinstance(value, str) and not matches(rule, value):
                yield jsonschema.ValidationError(f"{value!r} does not match {rule!r}")
            return
        if keyword == "multipleOf" and validator.is_type(value, "number"):
            if Fraction(str(value)) % Fraction(str(rule)) == 0:
                return  # As floats, 19.99 is no multiple of 0.01.
        elif keyword.endswith("Properties") and (patterns := schema.get("patternProperties")):
            found = {key: [r for p, r in patterns.items() if matches(p, key)] for key in value}
            literal = {rf"^{re.escape(key)}\Z": {"allOf": r} for key, r in found.items() if r}
            schema = schema | {"patternProperties": literal}
        yield from usual(validator, schema[keyword], value, schema) or ()


def _describe(error: jsonschema.ValidationError | jsonschema.SchemaError) -> str:
    return f"at {error.json_path}, {error.message[:_LONGEST_REASON]}."
