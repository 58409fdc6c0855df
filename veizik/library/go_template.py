"""Translates an Ollama TEMPLATE, which is in Go's template language, into Jinja.

The result writes a conversation as Ollama does when it has no tools and no thinking.
"""

import json
import re
from collections import ChainMap, deque
from itertools import count

_MAX_LENGTH = 1 << 15
_STRING = r'"(?:\\.|[^"\\])*+"|`[^`]*+`'
_ACTION = re.compile(rf"(?s)\{{\{{(-\s)?(/\*.*?\*/\s*-?|(?:{_STRING}|[^\"`}}])*+)\}}\}}")
_TOKEN = re.compile(rf"{_STRING}|:=|[()|,=]|[^\s()|,=:]+")
_OPERATORS = {"and": "and", "or": "or", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_TOP = "top"  # Go's `$`. In Jinja it is the namespace that holds every variable.
_FIELDS = {"Messages": "messages"} | {
    name: f"{_TOP}.{name}" for name in ("System", "Prompt", "Response")
}
_START = '{% set top = namespace(System="", Prompt="", Response="") %}'
_ADD = '{{% set top.{0} = (top.{0} ~ "\\n\\n" if top.{0} else "") ~ turn.content %}}'.format


def to_jinja(source: str) -> str:
    """Raise ValueError, with a clause, if the template uses what has no translation."""
    if len(source) > _MAX_LENGTH:
        raise ValueError("it is too long")
    each_turn = _START + "{% for turn in messages %}"
    if ".Messages" in source:
        system = '{% if turn.role == "system" %}' + _ADD("System") + "{% endif %}{% endfor %}"
        return each_turn + system + _Translator().translate(source)
    # The older form writes one exchange, and the last one ends where its response would begin.
    source += "" if ".Response" in source else "{{ .Response }}"
    return (
        f'{each_turn}{{% if top.Response and turn.role != "assistant" %}}'
        + _Translator().translate(source)
        + '{% set top.System = "" %}{% set top.Prompt = "" %}{% set top.Response = "" %}{% endif %}'
        + f'{{% if turn.role == "system" %}}{_ADD("System")}'
        + f'{{% elif turn.role == "assistant" %}}{_ADD("Response")}'
        + f"{{% else %}}{_ADD('Prompt')}{{% endif %}}{{% endfor %}}"
        + _Translator().translate(source, until=".Response")
    )


class _Translator:
    def __init__(self) -> None:
        self._names = ChainMap({".": _TOP, "$": _TOP})
        self._ends: list[str] = []
        self._numbers = count()
        self._tokens: deque[str] = deque()

    def translate(self, source: str, until: str = "") -> str:
        """Write nothing after the action that writes the field `until`."""
        pieces, result, ended = _ACTION.split(source), [], False
        for at in range(0, len(pieces), 3):
            text, trims, action = [*pieces[at : at + 3], "", ""][:3]
            if "{{" in text:
                raise ValueError("an action has no end")
            text = text.lstrip() if at and pieces[at - 1].endswith("-") else text
            if (text := text.rstrip() if trims else text) and not ended:
                result.append(f"{{{{ {_quoted(text)} }}}}")
            if (action := action.removesuffix("-").strip()) and not action.startswith("/*"):
                self._tokens = deque(_TOKEN.findall(action))
                try:
                    jinja = self._action()
                except (LookupError, RecursionError, TypeError, ValueError) as cause:
                    raise ValueError(f"it has {action[:60]!r}") from cause
                result.append("" if ended and jinja.startswith("{{") else jinja)
                ended |= action == until
        if self._ends:
            raise ValueError("a block has no end")
        return "".join(result)

    def _action(self) -> str:
        if self._take("end"):
            self._names = self._names.parents
            return self._ends.pop()
        if self._take("else"):
            self._names.maps[0].clear()
            return f"{{% elif {self._value()} %}}" if self._take("if") else "{% else %}"
        if keyword := self._take("continue", "break"):
            return f"{{% {keyword} %}}"
        keyword, variables = self._take("if", "with", "range"), []
        while {":=", "="} & {*self._tokens}:
            variables.append(self._tokens.popleft())
            declares = self._take(",", ":=", "=") != "="
        value = self._value()
        if not (keyword or variables):
            return f"{{{{ {value} }}}}"
        opening, values = "", [value]
        if keyword:
            self._names = self._names.new_child()
            self._ends.append("{% endfor %}" if keyword == "range" else "{% endif %}")
            opening = f"{{% if {value} %}}"
        if keyword == "range":
            item = f"item{next(self._numbers)}"
            opening, values = f"{{% for {item} in ({value} or []) %}}", ["loop.index0", item]
        if keyword in ("range", "with"):
            self._names["."] = values[-1]
        for name, each in zip(reversed(variables), reversed(values), strict=False):
            if declares:
                self._names[name] = f"{_TOP}.value{next(self._numbers)}"
            opening += f"{{% set {self._names[name]} = {each} %}}"
        return opening

    def _take(self, *wanted: str) -> str:
        return self._tokens.popleft() if self._tokens and self._tokens[0] in wanted else ""

    def _value(self, *piped: str) -> str:
        """Translate a pipeline, up to the end of the action or a closing parenthesis."""
        is_call = self._tokens[0].isalpha() and self._tokens[0] not in ("true", "false", "nil")
        function, operands = self._tokens.popleft() if is_call else "", []
        while self._tokens and self._tokens[0] not in ")|":
            operands.append(self._operand())
        value = f"({_call(function, [*operands, *piped])})" if function else operands[0]
        return self._value(value) if self._take("|") else value

    def _operand(self) -> str:
        token = self._tokens.popleft()
        if token == "(":
            value = self._value()
            self._take(")")
            return value
        if token[0] in '"`':
            return _quoted(json.loads(token) if token[0] == '"' else token[1:-1])
        if token[0] not in ".$":
            words = {"true": "true", "false": "false", "nil": "none"}
            return token if token.isdecimal() else words.get(token) or _call(token, [])
        name, *fields = token.split(".")
        value = self._names[name or "."]
        for field in filter(None, fields):
            own = {"Role": f"{value}.role", "Content": f"{value}.content"}
            value = (_FIELDS if value == _TOP else own).get(field, '""')  # as for .Tools
        return value


def _call(function: str, operands: list[str]) -> str:
    if function in _OPERATORS:
        return f" {_OPERATORS[function]} ".join(operands)
    if function == "eq":
        return " or ".join(f"{operands[0]} == {other}" for other in operands[1:])
    if function == "printf":
        texts = map(_quoted, re.split("%[sdv]", json.loads(operands[0])))
        pairs = zip(texts, [*operands[1:], '""'], strict=True)
        return " ~ ".join(each for pair in pairs for each in pair)
    forms = {
        "not": "not {}",
        "len": "{} | length",
        "index": "{}[{}]",
        "slice": "{}[{}:{}]",
        "json": "{} | tojson",
        "currentDate": 'strftime_now("%Y-%m-%d")',
    }
    return forms[function].format(*operands, "")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
