"""Answers `ps`, `stop` and `chat` on this user's private socket. See `host/control.py` too."""

import asyncio
import errno
import json
import logging
import os
import socket
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from veizik import __version__
from veizik.engine import control
from veizik.model.context import AGENT_CONTEXT
from veizik.model.modes import find_mode
from veizik.serve.errors import ApiError
from veizik.serve.pool import HeldModel, Pool
from veizik.serve.resident import Resident
from veizik.site.home import Home
from veizik_base.errors import UsageError, VeizikError
from veizik_base.platform.processes import is_suspended

_LOG = logging.getLogger(__name__)
Json = dict[str, Any]


@contextmanager
def listening(home: Home, warn: Callable[[str], None]) -> Iterator[socket.socket | None]:
    """Yield a new listening socket in the private folder, or None if there can be none."""
    with ExitStack() as stack:
        listener: socket.socket | None
        try:
            home.state.mkdir(0o700, parents=True, exist_ok=True)
            control.servers_folder(home).mkdir(0o700, exist_ok=True)
            folder = stack.enter_context(control.private_folder(home))
            _remove_abandoned(folder)
            path = folder / f"{control.machine_prefix()}{os.urandom(6).hex()}.sock"
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            # It gets its name once it listens, or another server might take it for abandoned.
            listener.bind(str(path.with_suffix(".new")))
            listener.listen(128)
            stack.callback(path.with_suffix(".new").rename(path).unlink, missing_ok=True)
        except OSError as cause:
            warn(
                "`veizik ps`, `stop` and `chat` won't find this server. It can't have a socket in "
                f"{control.servers_folder(home)}: {cause.strerror}."
            )
            listener = None
        yield listener


def _remove_abandoned(folder: Path) -> None:
    for path in folder.glob(f"{control.machine_prefix()}*.sock"):
        with socket.socket(socket.AF_UNIX) as trial:
            trial.setblocking(False)
            if trial.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink(missing_ok=True)


class Controller:
    def __init__(self, pool: Pool, url: str, stop: Callable[[], None]) -> None:
        self._pool, self._url, self._stop = pool, url, stop

    async def __call__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one connection's requests. A model that it holds is released when it closes."""
        pid, user = control.peer(writer.get_extra_info("socket"))
        with closing(writer), suppress(OSError, ValueError, asyncio.CancelledError):
            while user == os.geteuid() and (line := await reader.readline()):
                try:
                    request = _read(line)
                    if request["do"] == "hold":
                        await self._until_closed(reader, self._hold(request, pid, writer))
                        return
                    _send(writer, await self._answer(request))
                except (VeizikError, ApiError) as error:
                    _send(writer, _as_json(error))

    async def _answer(self, request: Json) -> Json:
        pool = self._pool
        if request["do"] == "status":
            return {
                "version": __version__,
                "url": self._url,
                "on_demand": pool.sole is None and not pool.stopping,
                "open": pool.open,
                "models": [
                    _describe(each) for each in pool.loader.loaded if not each.supervisor.ended
                ],
            }
        if request["do"] != "stop":
            raise UsageError("This server does not know that request.", "Restart `veizik serve`.")
        if request.get("model") is None:
            self._stop()
            return {"server": True, "model": None}
        try:
            key = (await pool.find(request["model"])).model.key
        except VeizikError:
            return {"server": False, "model": None}
        if pool.sole:
            self._stop()
            return {"server": True, "model": key}
        residents = [each for each in pool.loader.residents if each.wanted.key == key]
        for resident in residents:
            pool.loader.unload(resident, "`veizik stop` asked for it")
        for resident in residents:
            await resident.gone.wait()
        return {"server": False, "model": key if residents else None}

    async def _hold(self, request: Json, pid: int, writer: asyncio.StreamWriter) -> None:
        """Name a model's engine to `chat`, and hold the model and a slot until cancelled."""
        pool = self._pool
        if pool.sole:
            raise UsageError("This server has one model, and does not share its engine.")
        async with AsyncExitStack() as stack:
            stack.enter_context(pool.admit())
            offer = await pool.find(request["model"])
            wanted, least = pool.wanted(offer), request.get("context")
            if request.get("mode"):
                wanted = replace(wanted, mode=find_mode(request["mode"]).name)
            if least and wanted.context != "auto" and least > (wanted.context or AGENT_CONTEXT):
                wanted = replace(wanted, context=least)
            held = await stack.enter_async_context(pool.hold(offer, wanted))
            # Only a load shows how much of the default context fits in memory.
            if least and held.resident.supervisor.engine.context < least:
                held.release()
                held = await stack.enter_async_context(
                    pool.hold(offer, replace(wanted, context=least))
                )
            await stack.enter_async_context(held.slot())
            _send(writer, _engine(held))
            # A chat that was suspended with Ctrl-Z must not keep anything waiting for ever.
            resident = held.resident
            while not (
                (resident.leaving or resident.queue.waiting or pool.stopping) and is_suspended(pid)
            ):
                await asyncio.sleep(1)

    @staticmethod
    async def _until_closed(reader: asyncio.StreamReader, work: Coroutine[Any, Any, None]) -> None:
        task, closed = asyncio.create_task(work), asyncio.create_task(reader.read(1))
        try:
            await asyncio.wait((task, closed), return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            closed.cancel()
            await asyncio.gather(task, closed, return_exceptions=True)
        if not task.cancelled():
            task.result()


def _read(line: bytes) -> Json:
    request = json.loads(line)
    if (
        not isinstance(request, dict)
        or request.get("format") != control.FORMAT
        or "do" not in request
    ):
        raise UsageError(
            f"The running server is veizik {__version__}, which can't read this request.",
            "End its process, and start it again.",
        )
    return request


def _send(writer: asyncio.StreamWriter, reply: Json) -> None:
    if not writer.is_closing():
        writer.write(json.dumps(reply).encode() + b"\n")


def _as_json(error: VeizikError | ApiError) -> Json:
    hint = error.hint if isinstance(error, VeizikError) else ""
    return {"error": type(error).__name__, "message": error.message, "hint": hint}


def _describe(resident: Resident) -> Json:
    server = resident.supervisor.server
    return {
        "model": resident.wanted.key,
        "devices": server.placement.devices,
        "memory_bytes": server.placement.host_bytes + server.placement.gpu_bytes,
        "idle_seconds": int(resident.idle_seconds),
        "mode": server.verified.mode.name,
        "context": resident.supervisor.engine.context,
        "slots": resident.queue.slots,
        "requests": resident.users,
    }


def _engine(held: HeldModel) -> Json:
    supervisor = held.resident.supervisor
    server, verified = supervisor.server, supervisor.server.verified
    weights = verified.weights.model
    return {
        "socket": str(server.socket),
        "pid": server.child.pid,
        "model": verified.model.key,
        "mode": verified.mode.name,
        "context": supervisor.engine.context,
        "placement": server.placement.description,
        "vision": supervisor.engine.vision,
        "weights": str(weights.path),
        "weights_sha256": weights.sha256,
        "weights_type": weights.type,
        "engine_sha256": verified.engine.sha256,
    }
