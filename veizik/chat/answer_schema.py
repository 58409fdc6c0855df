"""Holds an answer to a JSON schema.

The engine enforces most rules as it writes, and the finished answer is validated against them all.
"""

import json
import math
import re
from pathlib import Path

from veizik.prompt.schemas import Simplifier
from veizik.prompt.validation import Validator
from veizik_base.errors import InputError, MachineError, UsageError
from veizik_base.files import read_text

_MAX_BYTES = 1 << 20
_CORRECT_IT = "Correct the schema, and try again."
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
            self._validator = Validator(schema)
        except ValueError as cause:
            raise InputError(f"The schema {path} is not JSON: {cause}.", _CORRECT_IT) from cause
        except RecursionError as cause:
            raise self._fault("it is nested too deeply.") from cause
        if self._validator.fault:
            raise self._fault(self._validator.fault)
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
        except (ValueError, RecursionError) as cause:
            reason = str(cause)
        else:
            if not (reason := self._validator.breach(value)):
                return _one_line(value)
        raise MachineError(
            f"The answer breaks the schema: {reason}\nThe model wrote: {answer}",
            "The engine can't enforce that rule as it writes. State it in the question, "
            "or try again.",
        )

    def _fault(self, reason: str) -> UsageError:
        return UsageError(f"The schema {self._path} can't be used: {reason}", _CORRECT_IT)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _one_line(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
