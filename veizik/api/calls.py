"""Wraps the methods of the pack's `Llama`, to check its weights and apply its model's settings."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, Literal, Protocol, overload

from veizik.guard.verify import VerifiedModel
from veizik.model.settings import with_sampling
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


def attach(llama: Llama, verified: VerifiedModel) -> None:
    kind: type = type(llama)
    _wrap_methods(kind)
    _MODELS[llama] = verified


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
    """Return the sampling and the system message that `serve` would give such a request."""
    model, chat = with_sampling(verified.model, verified.settings), "messages" in given
    as_text = (given.get("response_format") or {}).get("type", "text") == "text"
    free = chat and as_text and not given.get("grammar")  # A grammar leaves no room to think.
    chosen, prose = {it: given.get(it) for it in SAMPLING_NAMES}, free and not given.get("tools")
    values = sampling_settings(model, chosen, thinking=free and bool(model.thinking), prose=prose)
    system, messages = verified.settings.system, given.get("messages", ())
    if chat and system and not any(it.get("role") in ("system", "developer") for it in messages):
        values["messages"] = [{"role": "system", "content": system}, *messages]
    return values


def _refuse_ignored_format(given: Mapping[str, Any]) -> None:
    """`Llama` would answer in free text, and its own schemas can't hold every rule."""
    wanted = given.get("response_format") or {"type": "text"}
    if not isinstance(wanted, Mapping) or wanted.get("type") not in ("text", "json_object"):
        raise UsageError(
            'A loaded model takes a response_format of type "text" or "json_object" only.',
            "For OpenAI's json_schema form, use `veizik.Device().serve(MODEL)`. "
            'Or pass {"type": "json_object", "schema": SCHEMA}, which enforces fewer rules.',
        )
