"""The service listens in the foreground for a vendor, or in a thread while a command needs it."""

import ipaddress
import json
import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from veizik_base.addresses import is_loopback
from veizik_base.errors import InputError, MachineError, UsageError
from veizik_base.http_server import DeadlineProtocol
from veizik_base.times import iso_time
from veizik_licensing.daemon.service import Service
from veizik_licensing.daemon.web.app import create_app
from veizik_licensing.protocol import checked_service_url

_BACKLOG = 2048
_STALL_MILLISECONDS = 120_000


@dataclass(frozen=True)
class ListenOptions:
    host: str = "127.0.0.1"
    port: int = 0
    public_url: str | None = None  # This overrides the address in the state folder.
    proxies: tuple[str, ...] = ()  # X-Forwarded-For is trusted from these addresses or networks.
    certificate: Path | None = None
    private_key: Path | None = None


class JsonFormatter(logging.Formatter):
    """Formats each log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": iso_time(int(record.created)),
            "level": record.levelname.lower(),
            "event": record.getMessage().strip(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Protocol(DeadlineProtocol):
    def shutdown(self) -> None:
        """Cut a download at once. It resumes by itself, and waiting would delay a restart."""
        if self.cycle and self.cycle.scope["path"].startswith("/v1/weights/"):
            self.transport.abort()
        else:
            super().shutdown()


def serve(service: Service, options: ListenOptions, ready: Callable[[str], None]) -> None:
    """Serve until a signal arrives. `ready` gets the local address once the port is open."""
    server = _server(service, options)
    with _listen(options) as listener:
        ready(_address(options, listener))
        server.run([listener])


@contextmanager
def serving(service: Service, options: ListenOptions | None = None) -> Iterator[str]:
    """Serve in a thread and yield the address, which by default is a free loopback port."""
    options = options or ListenOptions()
    server = _server(service, options)
    with _listen(options) as listener:
        address = _address(options, listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


def _server(service: Service, options: ListenOptions) -> uvicorn.Server:
    public_url = options.public_url or service.state.public_url
    public_url = checked_service_url(public_url) if public_url else None
    _check_transport_security(options, public_url)
    service.signer()
    config = uvicorn.Config(
        create_app(service, public_url),
        log_config=None,
        access_log=False,
        server_header=False,
        http=_Protocol,
        ws="none",
        backlog=_BACKLOG,
        timeout_graceful_shutdown=10,
        proxy_headers=bool(options.proxies),
        forwarded_allow_ips=list(options.proxies),
        ssl_certfile=options.certificate,
        ssl_keyfile=options.private_key,
    )
    try:
        config.load()
    except OSError as cause:
        raise InputError(
            f"Could not load the TLS certificate and key: {cause.strerror or cause}.",
            "Give PEM files that belong together, the key without a passphrase.",
        ) from cause
    return uvicorn.Server(config)


def _check_transport_security(options: ListenOptions, public_url: str | None) -> None:
    """Raise `UsageError` if these options could send passwords over a network in plain HTTP."""
    for proxy in options.proxies:
        try:
            ipaddress.ip_network(proxy)
        except ValueError as cause:
            raise UsageError(
                f"{proxy!r} is not an address or a network.",
                "Give --behind-proxy the proxy's own, such as 127.0.0.1 or 10.0.0.0/8.",
            ) from cause
    if options.private_key and not options.certificate:
        raise UsageError("--tls-key needs --tls-cert.", "Give both.")
    exposed = not is_loopback(options.host)
    if exposed and not (options.certificate or options.proxies):
        raise UsageError(
            f"Passwords would cross the network in plain HTTP on {options.host}.",
            "Give --tls-cert and --tls-key, or declare a TLS proxy with --behind-proxy ADDRESS.",
        )
    if (exposed or options.proxies) and not (public_url or "").startswith("https:"):
        raise UsageError(
            "A service that others reach needs its public HTTPS address.",
            "Give --public-url https://HOST.",
        )


def _listen(options: ListenOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        address = (options.host, options.port)
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as cause:
        reason = (cause.strerror or str(cause)).partition(" (while")[0]
        raise MachineError(
            f"Could not listen on {options.host} port {options.port}: {reason}.",
            "Choose another --host or --port.",
        ) from cause
    # Connections inherit this, so a client that stops reading a download loses its place.
    with suppress(AttributeError, OSError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALL_MILLISECONDS)
    return listener


def _address(options: ListenOptions, listener: socket.socket) -> str:
    host = f"[{options.host}]" if ":" in options.host else options.host
    scheme = "https" if options.certificate else "http"
    return f"{scheme}://{host}:{listener.getsockname()[1]}"
