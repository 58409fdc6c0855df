"""Wraps the methods of the pack's `Llama`, to check its weights and apply its model's settings."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cache, wraps
from itertools import takewhile
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

from veizik.guard.verify import VerifiedModel
from veizik.model.settings import with_sampling
from veizik.model.templates import chosen_template, require_template
from veizik.prompt.sampling import sampling_settings
from veizik.site.config import SAMPLING_NAMES
from veizik_base.errors import UsageError

if TYPE_CHECKING:
    import llama_cpp

    class _Completion(Protocol):
        @overload
        def __call__(
            self, *a: Any, stream: Literal[True], **k: Any
        ) -> Iterator[dict[str, Any]]: ...
        @overload
        def __call__(self, *a: Any, stream: Literal[False] = ..., **k: Any) -> dict[str, Any]: ...
        @overload
        def __call__(self, *a: Any, stream: bool, **k: Any) -> Any: ...

    class Llama(llama_cpp.Llama):  # type: ignore[misc]
        """Types for the usual calls, since a type checker can't see the pack's `llama_cpp`."""

        __call__: _Completion
        create_completion: _Completion
        create_chat_completion: _Completion


_MODELS: weakref.WeakKeyDictionary[Llama, VerifiedModel] = weakref.WeakKeyDictionary()


def attach(
    llama: Llama, verified: VerifiedModel, bindings: ModuleType, *, own_format: bool
) -> None:
    """`own_format` says that the caller has told `Llama` how to write a conversation."""
    if not own_format:
        _set_template(llama, verified, bindings)
    kind: type = type(llama)
    _wrap_methods(kind)
    _MODELS[llama] = verified


def _set_template(llama: Llama, verified: VerifiedModel, bindings: ModuleType) -> None:
    model, header = verified.model, verified.weights.header
    if template := chosen_template(model):
        ids = (llama.token_eos(), llama.token_bos())
        eos, bos = (llama._model.token_get_text(each) if each >= 0 else "" for each in ids)
        if llama._model.add_bos_token() and "bos_token" not in template:  # as the server does
            template = "{{ bos_token }}" + template
        formatter = bindings.llama_chat_format.Jinja2ChatFormatter
        llama.chat_handler = formatter(template, eos, bos, stop_token_ids=ids[:1]).to_chat_handler()
    elif not header.chat_template:  # `Llama` would fall back on Llama 2's.
        llama.chat_handler = lambda **request: require_template(model, header)


@cache
def _wrap_methods(kind: type) -> None:
    for name in ("eval", "sample", "embed"):  # Every result comes through one of these.
        setattr(kind, name, _checking(getattr(kind, name)))
    for name in ("__call__", "create_completion", "create_chat_completion"):
        setattr(kind, name, _with_settings(getattr(kind, name)))


def _checking(method: Callable[..., Any]) -> Callable[..., Any]:
    """Give no result once an object's weights have changed."""

    @wraps(method)
    def checked(self: Llama, *arguments: Any, **options: Any) -> Any:
        if (verified := _MODELS.get(self)) is None:
            return method(self, *arguments, **options)
        with verified.weights.unchanged():
            return method(self, *arguments, **options)

    return checked


def _with_settings(method: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @wraps(method)
    def call(self: Llama, *arguments: Any, **options: Any) -> Any:
        given = signature.bind(self, *arguments, **options).arguments
        if verified := _MODELS.get(self):
            _refuse_ignored_format(given)
            given |= _defaults(verified, given)
        return method(**given)

    return call


def _defaults(verified: VerifiedModel, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that `serve` would give such a request."""
    model, chat = with_sampling(verified.model, verified.settings), "messages" in given
    as_text = (given.get("response_format") or {}).get("type", "text") == "text"
    free = chat and as_text and not given.get("grammar")  # A grammar leaves no room to think.
    chosen, prose = {it: given.get(it) for it in SAMPLING_NAMES}, free and not given.get("tools")
    values = sampling_settings(model, chosen, thinking=free and bool(model.thinking), prose=prose)
    settings, messages = verified.settings, given.get("messages", ())
    if settings.stop and as_text and not (given.get("stop") or given.get("grammar")):
        values["stop"] = list(settings.stop)
    if settings.max_tokens and "max_tokens" not in given:
        values["max_tokens"] = settings.max_tokens
    if chat:
        system = list(takewhile(_is_system, messages))
        late = any(map(_is_system, messages)) and not system
        opening = settings.messages if late else settings.opening(system)
        values["messages"] = [*opening, *messages[len(system) :]]
    return values


def _is_system(message: Mapping[str, Any]) -> bool:
    return message.get("role") in ("system", "developer")


def _refuse_ignored_format(given: Mapping[str, Any]) -> None:
    """`Llama` would answer in free text, and its own schemas can't hold every rule."""
    wanted = given.get("response_format") or {"type": "text"}
    if not isinstance(wanted, Mapping) or wanted.get("type") not in ("text", "json_object"):
        raise UsageError(
            'A loaded model takes a response_format of type "text" or "json_object" only.',
            "For OpenAI's json_schema form, use `veizik.Device().serve(MODEL)`. "
            'Or pass {"type": "json_object", "schema": SCHEMA}, which enforces fewer rules.',
        )
