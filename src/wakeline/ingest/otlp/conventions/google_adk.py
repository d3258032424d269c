"""The `gcp.vertex.agent.*` attributes of Google's Agent Development Kit, version 1."""

from wakeline.ingest.otlp.conventions.base import Convention

CONVENTION = Convention(
    attributes={
        "input": ("gcp.vertex.agent.tool_call_args", "gcp.vertex.agent.llm_request"),
        "output": ("gcp.vertex.agent.tool_response", "gcp.vertex.agent.llm_response"),
    }
)
