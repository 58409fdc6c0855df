"""Answers `ps`, `stop` and `chat` on this user's private socket. See `engine.control` too."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
    suppress,
)
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from msgspec import structs
from starlette.requests import ClientDisconnect

from veizik import __version__
from veizik.engine import control
from veizik.engine.control import GetStatus, Hold, LoadedModel, Refusal, Status, Stop, Stopped
from veizik.engine.progress import Progress
from veizik.engine.protocol import LONGEST_PROMPT_TEXT
from veizik.guard.weights import WeightsChangedError
from veizik.model.context import AGENT_CONTEXT
from veizik.model.modes import find_mode
from veizik.serve.errors import ApiError
from veizik.serve.http.access import account_caller
from veizik.serve.http.endpoints import unless_disconnected
from veizik.serve.pool.pool import Pool
from veizik.serve.pool.resident import Resident
from veizik.site import Site
from veizik_base.errors import UsageError, VeizikError
from veizik_base.platform.accounts import account_id, make_folder
from veizik_base.platform.processes import is_suspended
from veizik_base.platform.sockets import connect, key_for, listen, own_peer, private_folder
from veizik_base.schema import JsonReader, Schema

_READER = JsonReader("The request", UsageError)
_Request: Any = GetStatus | Stop | Hold
_DuringHold: Any = control.CheckWeights | control.Begin | control.Report
LONGEST_REQUEST = 4 * LONGEST_PROMPT_TEXT  # JSON's escapes can treble a text.


@dataclass
class _Loan:
    """What the task that holds a model for `chat` shares with the task that reads its requests."""

    resident: Resident | None = None
    begins: asyncio.Queue[control.Begin] = field(default_factory=asyncio.Queue)
    progress: Progress = field(default_factory=Progress)


@contextmanager
def listening(site: Site, warn: Callable[[str], None]) -> Iterator[socket.socket | None]:
    """Yield a new listening socket in the private folder, or None if there can be none."""
    with ExitStack() as stack:
        listener: socket.socket | None
        try:
            make_folder(site.state, 0o700)
            control.servers_folder(site).mkdir(0o700, exist_ok=True)
            folder = stack.enter_context(private_folder(control.servers_folder(site)))
            _remove_abandoned(folder)
            path = folder / f"{control.machine_prefix()}{os.urandom(6).hex()}.sock"
            listener = stack.enter_context(listen(path))
            stack.callback(path.unlink, missing_ok=True)
        except OSError as cause:
            warn(
                "`veizik ps`, `stop` and `chat` won't find this server. It can't have a socket in "
                f"{control.servers_folder(site)}: {cause.strerror}."
            )
            listener = None
        yield listener


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob(f"{control.machine_prefix()}*.sock"):
        with suppress(OSError):
            try:
                connect(path, 0).close()
            except ConnectionRefusedError:
                path.unlink()


class Controller:
    def __init__(
        self, pool: Pool, url: str, stop: Callable[[], None], log: Callable[[str], None] | None
    ) -> None:
        self._pool, self._url, self._stop, self._log = pool, url, stop, log

    async def __call__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one connection's requests. A model that it holds is released when it closes."""
        channel = writer.get_extra_info("socket")
        with (
            closing(writer),
            suppress(OSError, ValueError, ClientDisconnect, asyncio.CancelledError),
        ):
            while (line := await reader.readline()) and (pid := own_peer(channel)) is not None:
                try:
                    request = _READER.parse(line, _Request)
                    if isinstance(request, Hold):
                        await self._lend(request, pid, reader, writer)
                        return
                    stops = isinstance(request, Stop)
                    _send(writer, await self._unload(request.model) if stops else self._status())
                except (VeizikError, ApiError) as error:
                    _send(writer, Refusal(error.message))

    def _status(self) -> Status:
        pool = self._pool
        models = [
            _describe(each) for each in pool.loader.residents if not (each.loaded and each.ended)
        ]
        return Status(__version__, self._url, not (pool.pinned or pool.stopping), pool.open, models)

    async def _unload(self, model: str | None) -> Stopped:
        """Unload a model. The server stops if none is named, or if that is its pinned model."""
        pool = self._pool
        try:
            key = None if model is None else (await pool.find(model)).model.key
        except VeizikError:
            return Stopped(server=False)
        if key is None or pool.pinned:
            self._stop()
            return Stopped(server=True, model=key)
        unloaded = await pool.unload(key, "`veizik stop` asked for it")
        return Stopped(server=False, model=key if unloaded else None)

    async def _lend(
        self, request: Hold, pid: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Hold a model for `chat`, and answer the requests that follow."""
        lent = _Loan()

        async def read_requests() -> None:
            with suppress(OSError, ValueError, UsageError):
                while (line := await reader.readline()) and lent.resident:
                    match _READER.parse(line, _DuringHold):
                        case control.Begin() as begin:
                            lent.begins.put_nowait(begin)
                        case control.Report(progress=progress):
                            for name, value in structs.asdict(progress).items():
                                setattr(lent.progress, name, value)
                        case _:
                            _send(writer, await _weights_change(lent.resident))

        async def hold() -> None:
            try:
                await self._hold(request, pid, writer, lent)
            except InterruptedError:  # A suspended chat has lost its hold, but may yet ask.
                while await lent.begins.get():
                    _send(writer, Refusal("The chat lost its turn while it was suspended."))
            except (VeizikError, ApiError) as error:
                # The connection ends with this, since `listen` is still its reader.
                _send(writer, Refusal(error.message))

        await unless_disconnected(hold(), read_requests())

    async def _hold(
        self, request: Hold, pid: int, writer: asyncio.StreamWriter, lent: _Loan
    ) -> None:
        """Name a model's engine to `chat`, and hold the model and a slot until cancelled."""
        pool, caller = self._pool, account_caller(account_id())
        if pool.pinned:
            raise UsageError("This server has one model, and does not share its engine.")
        async with AsyncExitStack() as stack:
            stack.enter_context(pool.admit())
            offer = await pool.find(request.model)
            wanted, least = pool.wanted(offer), request.context
            if request.mode:
                wanted = replace(wanted, mode=find_mode(request.mode).name)
            if least and wanted.context != "auto" and least > (wanted.context or AGENT_CONTEXT):
                wanted = replace(wanted, context=least)
            held = await stack.enter_async_context(pool.hold(offer, wanted, caller))
            # Only a load shows how much of the default context fits in memory.
            if least and held.resident.engine.context < least:
                held.release()
                held = await stack.enter_async_context(
                    pool.hold(offer, replace(wanted, context=least), caller)
                )
            await stack.enter_async_context(held.slot())
            resident, caches = held.resident, held.engine.caches
            reply, answering = resident.server.describe(), AsyncExitStack()
            await stack.enter_async_context(answering)
            if resident.wanted.shared:
                relay = await stack.enter_async_context(_relaying(held.engine.socket))
                reply = structs.replace(reply, socket=str(relay))
            lent.resident = resident
            _send(writer, reply)
            # A chat that was suspended with Ctrl-Z must not keep anything waiting for ever.
            while caches and not (
                (resident.leaving or resident.waiting or pool.stopping) and is_suspended(pid)
            ):
                with suppress(TimeoutError):
                    async with asyncio.timeout(1):
                        begin = await lent.begins.get()
                    await answering.aclose()
                    text, lent.progress = begin.text.encode(), Progress()
                    answering.callback(self._log_answer, resident, lent.progress, time.monotonic())
                    slot = caches.slot_for(caller, text, lent.progress, on_disk=begin.on_disk)
                    _send(writer, control.ReadySlot(await answering.enter_async_context(slot)))
            raise InterruptedError  # The slot is then treated as after any cancelled request.

    def _log_answer(self, resident: Resident, progress: Progress, began: float) -> None:
        if self._log:
            seconds = time.monotonic() - began
            work = progress.summary if progress.phase == "writing" else f"left while {progress}"
            self._log(f"chat {seconds:.2f} s, {resident.wanted.key}, {work}")


@asynccontextmanager
async def _relaying(engine: Path) -> AsyncIterator[Path]:
    """Yield a socket that leads to the engine only until the block ends.

    A chat that wakes after losing its slot would otherwise put text in another caller's cache.
    """
    path, writers = engine.with_name(f"{os.urandom(4).hex()}.io"), []

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writers.append(writer)
        with closing(writer), suppress(OSError):
            while listener.is_serving() and (data := await reader.read(1 << 16)):
                if not writer.is_closing():
                    writer.write(data)
                await writer.drain()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, asyncio.CancelledError):
            from_engine, to_engine = await asyncio.open_connection(sock=connect(engine, 0))
            await asyncio.gather(copy(reader, to_engine), copy(from_engine, writer))

    listener = await asyncio.start_server(relay, sock=listen(path, key_for(engine)))
    try:
        yield path
    finally:
        listener.close()
        for writer in writers:
            writer.transport.abort()
        path.unlink(missing_ok=True)


async def _weights_change(resident: Resident) -> control.WeightsChange:
    try:
        while not resident.engine.weights.is_settled():
            await asyncio.sleep(0.05)
    except WeightsChangedError as change:
        return control.WeightsChange(change.message, change.hint)
    return control.WeightsChange("", "")


def _send(writer: asyncio.StreamWriter, reply: Schema) -> None:
    if not writer.is_closing():
        writer.write(control.as_line(reply))


def _describe(resident: Resident) -> LoadedModel:
    if not resident.loaded:
        seconds = int(time.monotonic() - resident.began)
        return LoadedModel(
            resident.wanted.key,
            requests=resident.users,
            phase=resident.phase,
            loading_seconds=seconds,
        )
    placement, caches = resident.server.placement, resident.engine.caches
    answers = tuple(caches.answers.values()) if caches else ()
    return LoadedModel(
        model=resident.wanted.key,
        devices=placement.devices,
        memory_bytes=placement.host_bytes + placement.gpu_bytes,
        idle_seconds=int(resident.idle_seconds),
        mode=resident.server.verified.mode.name,
        context=resident.engine.context,
        slots=resident.slots,
        requests=resident.users,
        phase=answers[0].phase if answers else "reading" if resident.users else "idle",
        answers=answers,
    )
