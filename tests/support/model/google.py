"""Google's Gemini API."""

import json
from contextlib import suppress

from tests.support.model.rules import require, validate_results, validate_tools
from tests.support.model.script import CACHED_TOKENS, OUTPUT_TOKENS, SIGNATURE, get_content_text, omit_none

PATHS = [
    "/v1beta/models/{model}:streamGenerateContent",
    "/v1beta1/publishers/google/models/{model}:streamGenerateContent",
    "/v1beta1/projects/{project}/locations/{location}/publishers/google/models/{model}:streamGenerateContent",
]

_ERRORS = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}


def validate_request(body):
    validate_tools(
        [(name, None) for name in list_tool_names(body)], name_pattern=r"[a-zA-Z_][\w.:-]{0,127}", max_count=512
    )
    require(
        list_tool_names(body) or "functionCallingConfig" not in body.get("toolConfig", {}),
        "toolConfig requires functions",
    )
    is_gemini_3 = body["model"].startswith("gemini-3")
    if list_tool_names(body) and not is_gemini_3:
        is_json = body.get("generationConfig", {}).get("responseMimeType") == "application/json"
        require(not is_json, "Function calling with a response mime type: 'application/json' is unsupported")
    call_names, previous_role = [], None
    for content in body["contents"]:
        require(content["parts"], "contents.parts must not be empty")
        results = [part["functionResponse"] for part in content["parts"] if "functionResponse" in part]
        validate_results(call_names, [result["name"] for result in results])
        if calls := [part for part in content["parts"] if "functionCall" in part]:
            require(previous_role == "user", "a function call turn must follow a user or function response turn")
            require(not is_gemini_3 or "thoughtSignature" in calls[0], "a function call is missing a thought_signature")
        call_names, previous_role = [part["functionCall"]["name"] for part in calls], content["role"]
    validate_results(call_names, [])


def parse_conversation(body):
    for content in body["contents"]:
        if content["role"] == "model":
            yield "assistant", get_content_text(content["parts"])
            continue
        for part in content["parts"]:
            if "functionResponse" in part:
                yield "tool", next(iter(part["functionResponse"]["response"].values()))
            else:
                yield "user", part["text"]


def list_tool_names(body):
    return [function["name"] for tool in body.get("tools", ()) for function in tool["functionDeclarations"]]


def build_error(failure):
    status = failure.code or _ERRORS.get(failure.status, "INTERNAL")
    return {"error": {"code": failure.status, "message": failure.message, "status": status}}


def _parse_arguments(call):
    """Returns the arguments, or None unless they are an object. Gemini then ends the response without a call."""
    with suppress(ValueError):
        if isinstance(arguments := json.loads(call.arguments), dict):
            return arguments
    return None


def generate_events(answer, request=None):
    def make_chunk(*parts, **candidate_fields):
        candidate = {"content": {"role": "model", "parts": parts}, **candidate_fields}
        return {"responseId": "resp_1", "modelVersion": "scripted", "candidates": [candidate]}

    signature = None
    for kind, value in answer.get_parts():
        if kind == "thinking":
            signature = SIGNATURE
            yield make_chunk({"text": value, "thought": True})
        elif kind != "call":
            yield from (make_chunk({"text": text}) for text in value)
        elif (arguments := _parse_arguments(value)) is None:
            yield make_chunk(finishReason="MALFORMED_FUNCTION_CALL")
            return
        else:
            function = omit_none(id=value.id, name=value.name, args=arguments)
            yield make_chunk(omit_none(functionCall=function, thoughtSignature=signature))
            signature = None
    if answer.is_finished:
        usage = {
            "promptTokenCount": answer.input_tokens,
            "cachedContentTokenCount": CACHED_TOKENS,
            "candidatesTokenCount": OUTPUT_TOKENS,
            "totalTokenCount": answer.input_tokens + OUTPUT_TOKENS,
        }
        reason = {"stop": "STOP", "length": "MAX_TOKENS", "filter": "SAFETY"}[answer.finish]
        yield {**make_chunk({"text": ""}, finishReason=reason), "usageMetadata": usage}
