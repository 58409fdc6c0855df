"""Reads uploaded files into one field of their form, so that a sign-in can carry them along.

Only the start of each file is kept. So a large one that was chosen by mistake fills no memory or
disk, and the others are still answered.
"""

from contextlib import aclosing
from typing import Annotated

import msgspec
from fastapi import Request
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.types import Scope

from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.web.context import MAX_FIELD_BYTES
from veizik_licensing.protocol import MAX_NAME

MAX_FILES = 250
_MAX_BYTES = 10_000  # of one file. A request has under 1,000.
_MAX_TOTAL_MB = 100
_Files = Annotated[list[tuple[str, bytes | None]], msgspec.Meta(max_length=MAX_FILES)]


class _TruncatingParser(MultiPartParser):
    def on_part_begin(self) -> None:
        super().on_part_begin()
        self._room = _MAX_BYTES + 1

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        if kept := min(end - start, self._room):
            self._room -= kept
            super().on_part_data(data, start, start + kept)


def has_files(scope: Scope) -> bool:
    kind = Headers(scope=scope).get("content-type", "") if scope["path"] == "/air-gap" else ""
    return kind.startswith("multipart/form-data")


def body_limit(scope: Scope) -> int | None:
    """Return the most bytes that a request may hold, or None if it can't be an upload."""
    if has_files(scope):
        return _MAX_TOTAL_MB * 10**6
    return MAX_FIELD_BYTES if scope["path"] in ("/air-gap", "/air-gap/sign-in") else None


async def read_form(request: Request) -> dict[str, str]:
    """Return a multipart form's fields, with its files in the field `files`."""
    try:
        async with aclosing(request.stream()) as body:
            parser = _TruncatingParser(request.headers, body, max_files=MAX_FILES, max_fields=32)
            parts = (await parser.parse()).multi_items()
    except (MultiPartException, HTTPException) as cause:
        raise _refusal(413 if isinstance(cause, HTTPException) else 400) from cause
    fields, files = {}, []
    for name, value in parts:
        if isinstance(value, str):
            fields[name] = value
            continue
        if value.filename:
            data = await value.read()
            files.append((value.filename[:MAX_NAME], data if len(data) <= _MAX_BYTES else None))
        await value.close()
    return fields | {"files": msgspec.json.encode(files).decode()}


def files_in(form: dict[str, str]) -> _Files:
    """Return each file's name and contents, which are None if it is too large."""
    try:
        files: _Files = msgspec.json.decode(form.get("files", "[]"), type=_Files)
    except msgspec.DecodeError as cause:
        raise _refusal(400) from cause
    return files


def _refusal(status: int) -> Problem:
    hint = f"Go back, and choose at most {MAX_FILES} request files, of {_MAX_TOTAL_MB} MB in all."
    return Problem(status, "invalid_request", "No request was answered.", hint)
