"""The senders, and their recipes as the docs show them."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

DIRECTORY = Path(__file__).parent
PAGE = DIRECTORY.parents[3] / "docs" / "guides" / "send-traces.md"
PROMPT, ANSWER = "Where is parcel 42?", "Parcel 42 is in Lyon."
REQUEST_TYPES = {"/v1/traces": ExportTraceServiceRequest, "/v1/logs": ExportLogsServiceRequest}

# The heading of each recipe, and the file in programs/ that runs after it.
_PROGRAMS = {
    "Pydantic AI": "pydantic_ai_agent.py",
    "OpenAI Agents": "openai_agents.py",
    "LangGraph with OpenInference": "langgraph_agent.py",
    "LangGraph with OpenLLMetry": "langgraph_agent.py",
    "LlamaIndex": "llamaindex_agent.py",
    "smolagents": "smolagents_agent.py",
    "Strands": "strands_agent.py",
    "Google ADK": "google_adk_agent.py",
    "Microsoft Agent Framework": "microsoft_agent.py",
    "Agno": "agno_agent.py",
    "Haystack": "haystack_agent.py",
    "OpenAI SDK with OpenTelemetry": "openai_loop.py",
    "OpenAI SDK with OpenLLMetry": "openai_loop.py",
    "Vercel AI SDK 7": "vercel_ai.mjs",
    "Vercel AI SDK 6": "vercel_ai.mjs",
    "Claude Code": "claude_code.sh",
    "Codex": "codex.sh",
}
_INSTALL_COMMAND = re.compile(r"(?m)^(?:pip|npm) install (.*)\n")


@dataclass(frozen=True)
class Recipe:
    """The blocks of "Every sender", of the language's section, and of the sender's own, in that order."""

    name: str
    program: Path
    packages: str
    shell_setup: str
    code_setup: str

    @property
    def recording_path(self):
        return DIRECTORY / "recordings" / f"{self.name}.jsonl"

    @property
    def digest(self):
        return hashlib.sha256(f"{self.packages}\n{self.shell_setup}\n{self.code_setup}".encode()).hexdigest()[:16]


def load_recipes():
    """Returns the recipes by name. Raises KeyError if the page has a recipe with no program."""
    sections = re.findall(r"(?ms)^(###?) ([^\n]+)\n(.*?)(?=^##|\Z)", PAGE.read_text())
    recipes, language_text = {}, ""
    for level, heading, text in sections[1:]:
        if level == "##":
            language_text = text
            continue
        blocks = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", sections[0][2] + language_text + text)
        shell = "".join(code for language, code in blocks if language == "sh")
        name = heading.lower().replace(" ", "-")
        recipes[name] = Recipe(
            name,
            DIRECTORY / "programs" / _PROGRAMS[heading],
            packages=" ".join(_INSTALL_COMMAND.findall(shell)),
            shell_setup=_INSTALL_COMMAND.sub("", shell),
            code_setup="".join(code for language, code in blocks if language != "sh"),
        )
    return recipes
