"""The model's script for every sender: one tool call, and then the answer."""

import json

from tests.ingest.otlp.senders.recipes import ANSWER
from tests.support.model import call, openai_responses, say
from tests.support.model.script import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, RawResponse

_CALLS = {
    "locate_parcel": {"parcel_id": 42},
    "Bash": {"command": "cat parcels.csv"},
    "exec_command": {"cmd": "cat parcels.csv"},
}


def respond(request):
    tool = next((name for name in _CALLS if name in request.tools), None)
    if tool and not any("Lyon" in text for _, text in request.conversation):
        step = call(tool, _CALLS[tool], id="call_1")
    elif "final_answer" in request.tools:
        step = call("final_answer", {"answer": ANSWER}, id="call_2")
    elif tool == "exec_command":
        return _build_final_answer_stream()
    else:
        step = say(ANSWER)
    is_streaming = request.body.get("stream") or "contents" in request.body
    return step if is_streaming else _build_chat_completion(step)


def _build_final_answer_stream():
    """Codex logs an answer only if its message has this phase, as those of OpenAI's models do."""
    events = list(openai_responses.generate_events(say(ANSWER)))
    for event in events:
        event.get("item", {})["phase"] = "final_answer"
    return RawResponse("".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode())


def _build_chat_completion(step):
    calls = [
        {"id": tool_call.id, "type": "function", "function": {"name": tool_call.name, "arguments": tool_call.arguments}}
        for tool_call in step.calls
    ]
    message = {"role": "assistant", "content": "".join(step.chunks) or None} | ({"tool_calls": calls} if calls else {})
    completion = {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": "scripted",
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}],
        "usage": {
            "prompt_tokens": INPUT_TOKENS,
            "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        },
    }
    return RawResponse(json.dumps(completion).encode(), "application/json")
