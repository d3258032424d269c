"""OpenTelemetry's current GenAI conventions, with messages as JSON attributes."""

from wakeline.ingest.otlp.conventions.base import Convention

CONVENTION = Convention(
    role_attribute="gen_ai.operation.name",
    roles={
        **dict.fromkeys(("chat", "text_completion", "generate_content"), "model"),
        **dict.fromkeys(("embeddings", "retrieval", "rerank", "create_agent"), "aside"),
        **dict.fromkeys(("invoke_agent", "invoke_workflow"), "agent"),
        "execute_tool": "tool",
    },
    attributes={
        "input": ("gen_ai.tool.call.arguments", "gen_ai.input.messages"),
        "output": ("gen_ai.tool.call.result", "gen_ai.output.messages"),
        "tool_name": ("gen_ai.tool.name",),
        "model": ("gen_ai.response.model", "gen_ai.request.model"),
        "provider": ("gen_ai.provider.name",),
        "finish_reason": ("gen_ai.response.finish_reasons",),
        "input_tokens": ("gen_ai.usage.input_tokens",),
        "output_tokens": ("gen_ai.usage.output_tokens",),
        "cache_read_tokens": ("gen_ai.usage.cache_read.input_tokens",),
        "cache_write_tokens": ("gen_ai.usage.cache_creation.input_tokens", "gen_ai.usage.cache_write.input_tokens"),
    },
)
