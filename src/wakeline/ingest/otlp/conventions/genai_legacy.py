"""The attribute names of earlier versions of the GenAI conventions."""

from wakeline.ingest.otlp.conventions.base import Convention

CONVENTION = Convention(
    attributes={
        "input": ("gen_ai.prompt",),
        "output": ("gen_ai.completion",),
        "provider": ("gen_ai.system",),
        "input_tokens": ("gen_ai.usage.prompt_tokens",),
        "output_tokens": ("gen_ai.usage.completion_tokens",),
        "cache_read_tokens": ("gen_ai.usage.cache_read_input_tokens",),
        "cache_write_tokens": ("gen_ai.usage.cache_creation_input_tokens", "gen_ai.usage.cache_write_input_tokens"),
    }
)
