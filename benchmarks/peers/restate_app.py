"""A minimal agent loop as a Restate service. It runs in the peer's own environment."""

import json
import sys
from pathlib import Path
from typing import Any

import aiohttp
import hypercorn.asyncio
import restate
import uvloop
from restate.serde import JsonSerde

port, workspace, model_url, asgi_server = sys.argv[1:]
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
FUNCTION = {"name": "read_file", "description": "Reads a text file of the workspace.", "parameters": PARAMETERS}
# Without an explicit serde, the SDK inspects the action's signature on every step.
RUN_OPTIONS = restate.RunOptions(serde=JsonSerde())
agent = restate.Service("agent")
http: aiohttp.ClientSession


async def call_model(messages: list[Any]) -> Any:
    body = {"model": "bench", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
    async with http.post(f"{model_url}/chat/completions", json=body) as response:
        return (await response.json())["choices"][0]["message"]


async def read_file(path: str) -> str:
    """A coroutine function, because the SDK would run a plain function in a thread."""
    return (Path(workspace) / path).read_text()


@agent.handler()
async def run_turn(context: restate.Context, prompt: str) -> str:
    messages = [{"role": "user", "content": prompt}]
    while True:
        message = await context.run_typed("model", call_model, RUN_OPTIONS, messages)
        if "tool_calls" not in message:
            return str(message["content"])
        messages.append(message)
        for call in message["tool_calls"]:
            arguments = json.loads(call["function"]["arguments"])
            content = await context.run_typed("read_file", read_file, RUN_OPTIONS, **arguments)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})


async def serve() -> None:
    global http
    app = restate.app([agent])
    async with aiohttp.ClientSession(raise_for_status=True) as http:
        if asgi_server == "uvicorn":
            await restate.serve(app, host="127.0.0.1", port=int(port))
            return
        # Restate's documentation recommends these limits for production.
        limits = dict.fromkeys(
            ["h2_max_concurrent_streams", "keep_alive_max_requests", "keep_alive_timeout"], 2**31 - 1
        )
        await hypercorn.asyncio.serve(app, hypercorn.Config.from_mapping(limits, bind=f"127.0.0.1:{port}"))


uvloop.run(serve())
