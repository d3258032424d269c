"""The WebSocket transport. It encodes a frame once for all recipients, and drops clients that stop reading."""

import asyncio
import functools

from starlette.websockets import WebSocketDisconnect
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets import Frame, Opcode, Request, State

from wakeline.core.limits import STALL_TIMEOUT_SECONDS


class StreamingWebSocketProtocol(WebSocketsSansIOProtocol):
    """Gives the route `state.send_text`, which bypasses the ASGI layers because they double the cost of a frame."""

    _stall_timer: asyncio.TimerHandle | None = None

    def handle_connect(self, event: Request) -> None:
        self.app_state = {**self.app_state, "send_text": self._send_text}
        super().handle_connect(event)

    async def _send_text(self, text: str) -> None:
        if not self.writable.is_set():
            await self.writable.wait()
        if self.conn.state is not State.OPEN or self.transport.is_closing():
            raise WebSocketDisconnect
        self.transport.write(_encode_frame(text))

    def pause_writing(self) -> None:
        super().pause_writing()
        self._start_stall_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._cancel_stall_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel_stall_timer()

    def _start_stall_timer(self) -> None:
        self._stall_timer = self.loop.call_later(
            STALL_TIMEOUT_SECONDS, self._abort_if_stalled, self.transport.get_write_buffer_size()
        )

    def _abort_if_stalled(self, previous_buffer_size: int) -> None:
        if self.transport.get_write_buffer_size() < previous_buffer_size:
            self._start_stall_timer()
        else:
            # `close` would wait forever for the buffer to be flushed.
            self.transport.abort()

    def _cancel_stall_timer(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()


@functools.lru_cache(maxsize=32)
def _encode_frame(text: str) -> bytes:
    return Frame(Opcode.TEXT, text.encode()).serialize(mask=False)
