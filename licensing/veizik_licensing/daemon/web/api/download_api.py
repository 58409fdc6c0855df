"""Devices ask these routes for private models' files."""

import os
import re
from collections.abc import AsyncIterator
from typing import Annotated, Any, BinaryIO

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from starlette.types import Receive, Scope, Send

from veizik_base.blobs import FolderStore
from veizik_base.platform.files import read_at
from veizik_base.schema import DIGEST, MODEL_KEY
from veizik_licensing.daemon import downloads
from veizik_licensing.daemon.problems import Problem
from veizik_licensing.daemon.web import context
from veizik_licensing.daemon.web.api import replies

MAX_TRANSFERS = 100  # Each holds two file descriptors, and up to two chunks in memory.
BUSY_TRANSFERS = 20  # From here on a download gets one connection, so that a fleet shares fairly.
_CHUNK_BYTES = 256 << 10
_RANGE = re.compile(r"bytes=([0-9]{1,18})-([0-9]{0,18})|bytes=-([0-9]{1,18})")

router = APIRouter(prefix="/v1", tags=["Private models"])


class DownloadRequest(BaseModel):
    model: str = Field(pattern=f"^{MODEL_KEY.pattern}$", description="The model's key")
    version: str = Field(pattern="^[0-9A-Za-z.+-]{0,64}$", description="For the audit log")
    sha256: str = Field(pattern=f"^{DIGEST.pattern}$", description="The file's digest")


class Transfers:
    """Keeps downloads to threads of their own, so that a renewal never waits for a slow store."""

    def __init__(self) -> None:
        self.asking, self.reading = CapacityLimiter(4), CapacityLimiter(2)
        self.running: list[str] = []  # the query of each one's address


@router.post("/downloads", **replies.of(replies.Download, "deviceKey"))
async def ask_for_address(request: Request, body: DownloadRequest) -> dict[str, Any]:
    """Answer a file's secret `url`, at which a download can start for `expires_in` seconds."""
    service, proof = context.service_of(request), context.proof_of(request)
    wanted = downloads.WantedFile(**body.model_dump())
    sender, base_url = context.address_of(request), context.public_url(request)
    url = await to_thread.run_sync(
        lambda: downloads.grant(service, proof, wanted, sender=sender, base_url=base_url),
        limiter=request.app.state.transfers.asking,
    )
    return {"url": url, "expires_in": downloads.ADDRESS_SECONDS}


@router.get("/weights/{model}/{sha256}", response_class=Response)
async def send_file(
    request: Request, model: str, sha256: str, token: Annotated[str, Query(max_length=100)] = ""
) -> Response:
    """Send a file, or one range of it, to whoever has an address from `/v1/downloads`."""
    service, transfers = context.service_of(request), request.app.state.transfers
    downloads.check_token(service, model, sha256, token)
    store = service.weights
    if not isinstance(store, FolderStore):
        raise downloads.no_such_file(model)
    file = await to_thread.run_sync(store.open, model, sha256, limiter=transfers.reading)
    if file is None:
        raise downloads.no_such_file(model)
    return _FileResponse(file, request.headers.get("range", ""), request.url.query, transfers)


class _FileResponse(Response):
    """Sends an open file and closes it.

    Starlette's FileResponse reads in the threads that renewals use, and reads on to the file's end
    after the client has gone.
    """

    def __init__(self, file: BinaryIO, wanted_range: str, query: str, transfers: Transfers) -> None:
        super().__init__()
        self._file, self._wanted_range, self._transfers = file, wanted_range, transfers
        self._query = query

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._transfers.running.append(self._query)
        try:
            await self._response()(scope, receive, send)
        finally:
            self._transfers.running.remove(self._query)
            self._file.close()

    def _response(self) -> Response:
        if len(running := self._transfers.running) > MAX_TRANSFERS:
            message, hint = "Too many downloads are running.", "Try again shortly."
            raise Problem(503, "busy", message, hint, {"Retry-After": "60"})
        if len(running) > BUSY_TRANSFERS and running.count(self._query) > 1:
            raise Problem(429, "busy", "Many downloads are running.", "Use one connection.")
        size = os.fstat(self._file.fileno()).st_size
        part = _parse_range(self._wanted_range, size)
        start, end = part or (0, size)
        # The last header keeps nginx from copying the file to its own disk on the way.
        headers = {
            "Content-Length": str(end - start),
            "Accept-Ranges": "bytes",
            "X-Accel-Buffering": "no",
        }
        if part:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        status = 206 if part else 200
        return StreamingResponse(
            self._read(start, end), status, headers, "application/octet-stream"
        )

    async def _read(self, start: int, end: int) -> AsyncIterator[bytes]:
        descriptor, limiter = self._file.fileno(), self._transfers.reading
        for offset in range(start, end, _CHUNK_BYTES):
            length = min(_CHUNK_BYTES, end - offset)
            yield await to_thread.run_sync(read_at, descriptor, length, offset, limiter=limiter)


def _parse_range(header: str, size: int) -> tuple[int, int] | None:
    """Return a range's start and end, or None for the whole file. Several ranges are ignored."""
    if not (found := _RANGE.fullmatch(header)):
        return None
    start = int(found[1]) if found[1] else max(size - int(found[3]), 0)
    end = min(int(found[2]) + 1, size) if found[2] else size
    if start >= end:
        headers = {"Content-Range": f"bytes */{size}"}
        raise Problem(416, "invalid_request", f"The file has {size:,} bytes.", headers=headers)
    return start, end
