"""A response with no token counts still counts toward a budget."""

import json

import pytest

from tests.support.model import end_early
from tests.support.model.script import RawResponse
from tests.support.server import format_profile, format_table, make_unique_text

PRICE = "price = {input = 100, output = 100}\n"


def respond_without_usage(text):
    choice = {"index": 0, "delta": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    chunk = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "scripted", "choices": [choice]}
    return RawResponse(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())


@pytest.mark.parametrize(
    "response", [respond_without_usage("x" * 300), end_early("x" * 300)], ids=["complete", "broken"]
)
def test_estimate_is_charged(serve, model, response):
    ana = serve(
        format_profile("test", model, max_retries=0) + PRICE, format_table("limits", user_usd_per_month=0.01)
    ).ana
    model.on(prompt := make_unique_text(), response)
    first, *others = [ana.run_turn(prompt) for _ in range(10)]

    assert sum(prompt in request.prompt for request in model.requests) == 1
    assert {result.error.code for result in others} == {"budget_exceeded"}
    [estimate] = [
        event.payload["usage"] for event in ana.trace(first.trace_id).events if event.payload.get("estimated")
    ]
    assert (estimate["outputTokens"], estimate["inputTokens"] > 100) == (100, True)
    assert first.trace_summary.usage.cost_usd == ana.usage().items[0].cost_usd > 0.01


def test_no_estimate_without_budget(serve, model):
    model.on(prompt := make_unique_text(), respond_without_usage("Done."))
    usage = serve(format_profile("test", model) + PRICE).ana.run_turn(prompt).trace_summary.usage
    assert (usage.output_tokens, usage.cost_usd) == (0, None)
