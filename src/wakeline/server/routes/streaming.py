"""Routes that stream executions: a snapshot, and the WebSocket that continues from it."""

import asyncio
import contextlib
from dataclasses import replace

from fastapi import WebSocket, WebSocketDisconnect, status
from pydantic import TypeAdapter, ValidationError

from wakeline.api_models.streaming import ClientMessage, ErrorFrame, SubscribeMessage, SubscriptionScope, TraceSnapshot
from wakeline.auth.authorization import Principal
from wakeline.core.errors import InvalidInputError, TooLargeError, UnauthenticatedError, UnavailableError, WakelineError
from wakeline.core.limits import MAX_SUBSCRIPTIONS_PER_SOCKET
from wakeline.server.errors import build_error_info, format_validation_errors
from wakeline.server.guard import authenticate_connection, create_guarded_router, get_services
from wakeline.server.parameters import CurrentCaller, TargetExecution
from wakeline.streaming import subscriptions

router = create_guarded_router("", "live")

_MESSAGE_ADAPTER: TypeAdapter[ClientMessage] = TypeAdapter(ClientMessage)
_REAUTHENTICATION_SECONDS = 2


@router.get("/executions/{id}/trace-snapshot")
async def get_trace_snapshot(caller: CurrentCaller, execution: TargetExecution) -> TraceSnapshot:
    """Returns the latest rows, at most 200 and 256 KB. Subscribe on `/ws/executions` after its `cursor`."""
    return await caller.services.subscriptions.get_snapshot(execution)


@router.websocket("/ws/executions")
async def follow_executions(socket: WebSocket) -> None:
    principal = replace(await authenticate_connection(socket), requested_owner=socket.query_params.get("owner") or None)

    await socket.accept()
    with contextlib.suppress(WebSocketDisconnect):
        await _Connection(socket, principal).serve()


class _Connection:
    """Serves one WebSocket. Each subscription is a task that writes to it, so a slow client blocks only itself."""

    def __init__(self, socket: WebSocket, principal: Principal) -> None:
        self._socket = socket
        self._send: subscriptions.Send = socket.state.send_text
        self._principal = principal
        self._tasks = asyncio.TaskGroup()
        self._subscriptions: dict[SubscriptionScope, asyncio.Task[None]] = {}

    async def serve(self) -> None:
        try:
            async with self._tasks:
                self._tasks.create_task(self._reauthenticate_periodically())
                while (message := await self._socket.receive())["type"] == "websocket.receive":
                    await self._handle_message(message.get("text") or message.get("bytes") or "")
                raise WebSocketDisconnect
        except ExceptionGroup as group:
            if not isinstance(cause := group.exceptions[0], UnauthenticatedError):
                raise cause from None
            await self._send_error(cause)
            await self._socket.close(status.WS_1008_POLICY_VIOLATION)

    async def _reauthenticate_periodically(self) -> None:
        while True:
            await asyncio.sleep(_REAUTHENTICATION_SECONDS)
            with contextlib.suppress(UnavailableError):
                await authenticate_connection(self._socket)

    async def _handle_message(self, text: str | bytes) -> None:
        try:
            request = _MESSAGE_ADAPTER.validate_json(text)
        except ValidationError as error:
            errors = ({**detail, "loc": ("message", *detail["loc"][1:])} for detail in error.errors())
            await self._send_error(InvalidInputError("invalid_message", format_validation_errors(list(errors))))
            return
        self._subscriptions = {scope: task for scope, task in self._subscriptions.items() if not task.done()}
        if previous_task := self._subscriptions.pop(request.scope, None):
            previous_task.cancel()
        if isinstance(request, SubscribeMessage):
            # A key that was revoked since the last check must not open a subscription.
            with contextlib.suppress(UnavailableError):
                await authenticate_connection(self._socket)
            if len(self._subscriptions) < MAX_SUBSCRIPTIONS_PER_SOCKET:
                self._subscriptions[request.scope] = self._tasks.create_task(self._run_subscription(request))
            else:
                message = (
                    f"A socket can have {MAX_SUBSCRIPTIONS_PER_SOCKET} subscriptions at most; UNSUBSCRIBE from some."
                )
                await self._send_error(TooLargeError("too_many_subscriptions", message), request.scope)

    async def _run_subscription(self, request: SubscribeMessage) -> None:
        try:
            await get_services(self._socket).subscriptions.run_subscription(self._principal, request, self._send)
        except WakelineError as error:
            await self._send_error(error, request.scope)

    async def _send_error(self, error: WakelineError, scope: SubscriptionScope | None = None) -> None:
        error_info = build_error_info(self._socket, error.code, error.message, error.details)
        frame = ErrorFrame(status=error.status, error=error_info, scope=scope)
        await self._send(frame.model_dump_json(by_alias=True))
