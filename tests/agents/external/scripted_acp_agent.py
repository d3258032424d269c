"""An ACP agent whose prompt is a JSON list of actions.

An object is sent as an update, or as the reply if it has `result` or `error`. A number is a pause in seconds.
"retry-relay" polls the relay until it is admitted, "request-model" sends one model request, "close" closes stdout, and
any other text is printed unchanged. Actions after the reply run after the turn.

The optional argument holds replies by method. If they include `authMethods`, sessions need the method "api-key".
Received messages are logged to received.jsonl.
"""

import http.client
import json
import os
import sys
import time
from pathlib import Path

replies = {
    "initialize": {"protocolVersion": 1, "agentCapabilities": {"loadSession": True, "sessionCapabilities": None}},
    "session/new": {"sessionId": "session"},
    "session/load": None,
    **json.loads(sys.argv[1] if sys.argv[1:] else "{}"),
}


def send_message(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def receive_message():
    line = sys.stdin.readline()
    with Path("received.jsonl").open("a") as log:
        log.write(line)
    return json.loads(line) if line else None


def request_model():
    relay = http.client.HTTPConnection(os.environ["RELAY"].removeprefix("http://"))
    body = {"model": "scripted", "stream": True, "messages": [{"role": "user", "content": "relayed request " * 20}]}
    relay.request("POST", "/chat/completions", json.dumps(body), {"authorization": f"Bearer {os.environ['TOKEN']}"})
    relay.getresponse().read()


def is_admitted():
    relay = http.client.HTTPConnection(os.environ["RELAY"].removeprefix("http://"))
    relay.request("GET", "/models", headers={"x-api-key": os.environ["TOKEN"]})
    return relay.getresponse().status == 200


def perform_actions(request_id, actions):
    has_replied = False
    for action in actions:
        match action:
            case "retry-relay":
                while not is_admitted():
                    time.sleep(0.1)
            case "request-model":
                request_model()
            case "close":
                os.close(1)
                time.sleep(600)
            case str():
                print(action, end="", flush=True)
            case float():
                time.sleep(action)
            case {"result": _} | {"error": _}:
                send_message(id=request_id, **action)
                has_replied = True
            case {"toolCall": _}:
                send_message(
                    id="permission", method="session/request_permission", params={"sessionId": "session", **action}
                )
                while (message := receive_message()) and message.get("id") != "permission":
                    pass
            case {"update": _}:
                send_message(method="session/update", params=action)
            case _:
                send_message(method="session/update", params={"sessionId": "session", "update": action})
    if not has_replied:
        send_message(id=request_id, result={"stopReason": "end_turn"})


is_authenticated = "authMethods" not in replies["initialize"]
while request := receive_message():
    if request.get("method") == "authenticate":
        is_authenticated = request["params"]["methodId"] == "api-key"
        send_message(
            id=request["id"], **({"result": {}} if is_authenticated else {"error": {"code": -32603, "message": "No."}})
        )
    elif request.get("method") in ("session/new", "session/load") and not is_authenticated:
        send_message(id=request["id"], error={"code": -32000, "message": "Authentication required"})
    elif request.get("method") == "session/prompt":
        perform_actions(request["id"], json.loads(request["params"]["prompt"][-1]["text"]))
    elif request.get("method") in replies:
        send_message(id=request["id"], result=replies[request["method"]])
