"""The HTTP server of the scripted model."""

import asyncio
import json
import threading
import weakref
from dataclasses import replace
from functools import partial

from aiohttp import web

from tests.support.model import anthropic, bedrock, google, openai_chat, openai_responses
from tests.support.model.rules import InvalidRequest
from tests.support.model.script import BlockedStep, ErrorStep, ModelRequest, RawResponse, fail, say

PROTOCOLS = (openai_chat, openai_responses, anthropic, google, bedrock)


def echo_prompt(request):
    return say(f"echo: {request.prompt}")


def encode_event(event):
    """Encodes a server-sent event."""
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


class ScriptedModel:
    """Each answer depends on its request alone, so concurrent turns and restarts do not disturb a script.

    `script` answers the prompts that no rule given to `on` matches. An invalid request gets HTTP 400, and its cause
    is added to `rejections`. `routes` are further aiohttp routes to serve.
    """

    def __init__(self, script=echo_prompt, port=0, routes=()):
        self._routes = routes
        self.rejections = []
        # Set this to imitate a server that closes an idle connection just as the client reuses it.
        self.closes_reused_connections = False
        self._used_connections = weakref.WeakSet()
        self._port = port
        self.requests = []
        self._script = script
        self._rules = []
        self._request_arrived = threading.Condition()

    def on(self, substring, *steps, anywhere=False):
        """Adds a rule that answers with `steps[request.step]`, or with the last step. The newest matching rule wins.

        The rule matches if `substring` is in the last prompt, or with `anywhere` in the whole request.
        """
        self._rules.insert(0, (lambda request: substring in (request.text if anywhere else request.prompt), steps))

    def wait_for(self, predicate, timeout=30):
        with self._request_arrived:
            request = self._request_arrived.wait_for(lambda: next(filter(predicate, self.requests), None), timeout)
        assert request, f"No matching request arrived within {timeout} s; received: {self.requests}"
        return request

    def base_url(self, protocol="openai-chat"):
        return self._origin if protocol in ("anthropic", "google", "bedrock", "google-cloud") else f"{self._origin}/v1"

    def __enter__(self):
        app = web.Application(client_max_size=2**30)
        for protocol in PROTOCOLS:
            for path in protocol.PATHS:
                app.router.add_post(path, partial(self._handle_request, protocol))
        app.add_routes(self._routes)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run_on_loop(self._runner.setup())
        self._run_on_loop(web.TCPSite(self._runner, "127.0.0.1", self._port, backlog=2048).start())
        self._origin = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    def __exit__(self, *_):
        self._run_on_loop(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run_on_loop(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _choose_step(self, request):
        steps = next((steps for matches, steps in self._rules if matches(request)), [self._script])
        step = steps[min(request.step, len(steps) - 1)]
        while callable(step) or isinstance(step, BlockedStep):
            if callable(step):
                step = step(request)
            elif step.release_event.is_set():
                step = step.next_step
            else:
                # A threading.Event cannot be awaited, and one thread for each blocked request would exhaust the pool.
                await asyncio.sleep(0.005)
        return step

    async def _handle_request(self, protocol, http_request):
        if self.closes_reused_connections:
            if http_request.transport in self._used_connections:
                http_request.transport.close()
                return web.Response()
            self._used_connections.add(http_request.transport)
        text = await http_request.text()
        body = json.loads(text)
        request = ModelRequest(
            list(protocol.parse_conversation(body)), protocol.list_tool_names(body), body, text, http_request.headers
        )
        with self._request_arrived:
            self.requests.append(request)
            self._request_arrived.notify_all()

        try:
            # Some protocols name the model in the path.
            protocol.validate_request({"model": http_request.match_info.get("model"), **body})
        except InvalidRequest as error:
            self.rejections.append(str(error))
            step = fail(400, str(error))
        else:
            step = await self._choose_step(request)
        if isinstance(step, ErrorStep):
            return web.json_response(protocol.build_error(step), status=step.status, headers=step.headers)
        if isinstance(step, RawResponse):
            response = web.StreamResponse(status=step.status, headers={"Content-Type": step.content_type})
            await response.prepare(http_request)
            await response.write(step.body)
            await asyncio.sleep(step.close_delay)
            return response

        calls_with_ids = (
            replace(call, id=f"call_{request.step}_{index}") if call.id is ... else call
            for index, call in enumerate(step.calls)
        )
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http_request)
        for event in protocol.generate_events(replace(step, calls=tuple(calls_with_ids)), request):
            await response.write(bedrock.encode_event(event) if protocol is bedrock else encode_event(event))
            await asyncio.sleep(step.pause)
        if step.finish == "reset":
            http_request.transport.close()
        return response
