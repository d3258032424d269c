"""The `ai.*` attributes of Vercel's AI SDK, up to version 6."""

from wakeline.ingest.otlp.conventions.base import Convention

_GENERATE_CALLS, _STREAM_CALLS = ("ai.generatetext", "ai.generateobject"), ("ai.streamtext", "ai.streamobject")

CONVENTION = Convention(
    role_attribute="ai.operationId",
    roles={
        **dict.fromkeys((*_GENERATE_CALLS, *_STREAM_CALLS), "agent"),
        **{f"{call}.dogenerate": "model" for call in _GENERATE_CALLS},
        **{f"{call}.dostream": "model" for call in _STREAM_CALLS},
        **dict.fromkeys(("ai.embed", "ai.embed.doembed", "ai.embedmany", "ai.embedmany.doembed"), "aside"),
        **dict.fromkeys(("ai.rerank", "ai.rerank.dorerank"), "aside"),
        "ai.toolcall": "tool",
    },
    attributes={
        "input": ("ai.toolCall.args", "ai.prompt.messages", "ai.prompt"),
        "output": ("ai.toolCall.result", "ai.response.object", "ai.response.text", "ai.response.toolCalls"),
        "tool_name": ("ai.toolCall.name",),
        "model": ("ai.response.model", "ai.model.id"),
        "provider": ("ai.model.provider",),
        "finish_reason": ("ai.response.finishReason",),
        "input_tokens": ("ai.usage.inputTokens", "ai.usage.promptTokens", "ai.usage.tokens"),
        "output_tokens": ("ai.usage.outputTokens", "ai.usage.completionTokens"),
        "cache_read_tokens": ("ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens"),
        "cache_write_tokens": ("ai.usage.inputTokenDetails.cacheWriteTokens",),
    },
)
