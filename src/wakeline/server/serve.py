"""`wakeline serve`: opens the store, starts the services, and serves HTTP until it receives SIGINT or SIGTERM."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import uvicorn

from wakeline.bootstrap import Services, start_server
from wakeline.config import Config
from wakeline.core.errors import InvalidInputError
from wakeline.core.limits import MAX_SOCKET_MESSAGE_BYTES
from wakeline.core.urls import build_sign_in_link, format_shell_exports
from wakeline.runtime.dispatch.local import LocalDispatcher
from wakeline.server.app import create_app
from wakeline.server.process import open_resources, tune_python_gc
from wakeline.server.websocket_protocol import StreamingWebSocketProtocol
from wakeline.storage import users
from wakeline.storage.store import hold_server_lock

_BACKLOG = 2048


async def run_server(
    config: Config, config_file: Path | None, data_dir: Path, host: str, port: int, *, demo: bool
) -> None:
    async with open_resources(config, config_file, data_dir, demo=demo) as resources:
        with _open_listener(host, port) as listener:
            url = _get_listener_url(listener)
            async with start_server(replace(resources, listen_url=url)) as (services, dispatcher):
                server = _Server(services, dispatcher)
                async with tune_python_gc(), hold_server_lock(resources.store, config, server.stop):
                    await _print_startup_message(services, url)
                    await server.serve([listener])


async def _print_startup_message(services: Services, url: str) -> None:
    print(f"Wakeline is at {url}, with its data in {services.store.data_dir}", flush=True)
    if key := await services.db.write(users.add_first_admin):
        link = build_sign_in_link(services.public_url, await services.db.write(users.issue_link_token, "admin"))
        print(f"\nThe user admin was created. Its key is shown only this once:\n\n{format_shell_exports(url, key)}\n")
        print(f"Or sign in within the hour, once: {link}\n", flush=True)


class _Server(uvicorn.Server):
    def __init__(self, services: Services, dispatcher: LocalDispatcher) -> None:
        super().__init__(
            uvicorn.Config(
                create_app(services),
                lifespan="off",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                ws=StreamingWebSocketProtocol,
                ws_max_size=MAX_SOCKET_MESSAGE_BYTES,
                # Compression would be done again for each subscriber.
                ws_per_message_deflate=False,
                backlog=_BACKLOG,
                timeout_keep_alive=75,
                timeout_graceful_shutdown=3,
            )
        )
        self._services = services
        self._dispatcher = dispatcher
        self._should_drain = True

    def stop(self) -> None:
        """Stops without waiting for the steps in progress."""
        self.should_exit, self._should_drain = True, False

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Uvicorn's own handler raises the signal again, which would end the process before the services stop."""
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, self.handle_exit, signal_number, None)
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._should_drain:
            # The listener is still open, since a step may call the API.
            await self._dispatcher.drain(self._services.config.server.drain)
        self._services.bus.close()
        await super().shutdown(sockets)


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=_BACKLOG
        )
    except OSError as error:
        raise InvalidInputError(
            "cannot_listen", f"Cannot listen on {host}:{port} ({error.strerror}); choose another --port."
        ) from None


def _get_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
