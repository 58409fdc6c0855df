"""Holds an answer to a JSON schema.

The engine enforces most rules as it writes, and the finished answer is validated against them all.
"""

import json
import math
import re
from pathlib import Path
from typing import Any

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable

from veizik.prompt.schemas import Simplifier
from veizik_base.errors import InputError, MachineError, UsageError
from veizik_base.files import read_text

_MAX_BYTES = 1 << 20
_LONGEST_REASON = 300
_CORRECT_IT = "Correct the schema, and try again."
# For a schema that does not name its draft. Older ones write tuples and bounds in other ways.
_DRAFTS = (jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator)
# JSON may hold these as they are, but a terminal acts on some, and UTF-8 can't spell the rest.
_UNSAFE = re.compile("[\x7f-\x9f\ud800-\udfff]")


class AnswerSchema:
    """A schema from a file. Raises InputError if it can't be read, or UsageError if it is wrong."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            text = read_text(path, "schema", _MAX_BYTES)
            schema = json.loads(text, parse_float=_finite, parse_constant=_finite)
            schema = {} if schema is True else schema
            if not isinstance(schema, dict):
                raise self._fault("it must be a JSON object.")
            self._validator = self._validator_for(schema)
        except ValueError as cause:
            raise InputError(f"The schema {path} is not JSON: {cause}.", _CORRECT_IT) from cause
        except RecursionError as cause:
            raise self._fault("it is nested too deeply.") from cause
        simplifier = Simplifier()
        self.for_engine = simplifier.simplify(schema, "$")
        if simplifier.fault:
            raise self._fault(f"at {simplifier.fault.where}, {simplifier.fault.reason}")
        # The engine only narrows the choice of tokens, and tells the model nothing.
        self.instruction = f"Answer in JSON that follows this schema:\n{_one_line(schema)}"

    def checked(self, answer: str, cut_short: str = "") -> str:
        """Return the answer as one line of JSON. Raise MachineError if it breaks the schema."""
        if cut_short:
            raise UsageError(
                f"The JSON is incomplete. {cut_short}",
                "Allow more tokens, or limit the schema's strings and arrays.",
            )
        try:
            value = json.loads(answer, parse_float=_finite)
            error = jsonschema.exceptions.best_match(self._validator.iter_errors(value))
        except Unresolvable as cause:
            raise self._fault(f"the reference {cause.ref!r} is not within it.") from cause
        except (ValueError, RecursionError) as cause:
            reason = str(cause)
        else:
            if error is None:
                return _one_line(value)
            reason = _describe(error)
        raise MachineError(
            f"The answer breaks the schema: {reason}\nThe model wrote: {answer}",
            "The engine can't enforce that rule as it writes. State it in the question, "
            "or try again.",
        )

    def _validator_for(self, schema: dict[str, Any]) -> Any:
        named = isinstance(schema.get("$schema"), str) and jsonschema.validators.validator_for(
            schema, default=_DRAFTS[0]
        )
        faults = []
        for draft in (named,) if named else _DRAFTS:
            try:
                draft.check_schema(schema)
            except jsonschema.SchemaError as fault:
                faults.append(fault)
            else:
                # With a registry of its own, the validator downloads no reference.
                return draft(schema, registry=Registry(), format_checker=draft.FORMAT_CHECKER)
        raise self._fault(_describe(faults[0]))

    def _fault(self, reason: str) -> UsageError:
        return UsageError(f"The schema {self._path} can't be used: {reason}", _CORRECT_IT)


def _describe(error: jsonschema.ValidationError | jsonschema.SchemaError) -> str:
    return f"at {error.json_path}, {error.message[:_LONGEST_REASON]}."


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _one_line(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
