"""The attributes that Pydantic AI adds to the GenAI conventions."""

from wakeline.ingest.otlp.conventions.base import Convention

CONVENTION = Convention(
    attributes={"input": ("tool_arguments", "pydantic_ai.all_messages"), "output": ("tool_response", "final_result")}
)
