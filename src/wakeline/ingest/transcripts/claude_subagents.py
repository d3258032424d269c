"""Locates the transcripts of a Claude Code session's subagents, workflow agents and in-process teammates."""

from collections import defaultdict
from pathlib import Path

from wakeline.ingest.transcripts.source import (
    Record,
    SourceFile,
    is_superseded,
    open_decompressed,
    parse_json,
    strip_compression_suffix,
)

_METADATA_SUFFIX = ".meta.json"


def is_metadata(path: Path) -> bool:
    """Whether `path` describes subagents, and is not a transcript."""
    return path.name.endswith(_METADATA_SUFFIX) or path.match("subagents/workflows/*/journal.jsonl")


class SubagentIndex:
    """The agent transcripts of one session. An agent is named by the stem of its file, such as `agent-a1b2`."""

    def __init__(self, session: SourceFile) -> None:
        self._session_directory = session.path.parent
        self._paths: dict[str, Path] = {}
        self._agent_by_call: dict[str, str] = {}
        self._agents_by_run: defaultdict[str, list[str]] = defaultdict(list)
        self._agents_by_teammate: defaultdict[str, list[str]] = defaultdict(list)
        directory = strip_compression_suffix(session.path).with_suffix("") / "subagents"
        for path in sorted(directory.rglob("agent-*")):
            if is_superseded(path):
                continue
            uncompressed = strip_compression_suffix(path)
            if is_metadata(uncompressed):
                with SourceFile(path, session.import_state).skip_if_malformed(), open_decompressed(path) as file:
                    self._add_metadata(uncompressed.name.removesuffix(_METADATA_SUFFIX), parse_json(file.read()))
            elif uncompressed.suffix == ".jsonl":
                self._paths[uncompressed.stem] = path
                if path.parent.parent == directory / "workflows":
                    self._agents_by_run[path.parent.name].append(uncompressed.stem)

    def get_path(self, agent: str) -> Path:
        """Returns the transcript of `agent`. Earlier versions of Claude Code wrote it beside the session's."""
        return self._paths.get(agent) or self._session_directory / Path(f"{agent}.jsonl").name

    def pop_subagent(self, call_id: str, result: Record) -> str | None:
        """Returns the subagent that the call started or resumed. `result` is the call's `toolUseResult`."""
        agent_id = result.get("agentId")
        return self._agent_by_call.pop(call_id, None) or (f"agent-{agent_id}" if agent_id else None)

    def list_background_agents(self, result: Record) -> list[str]:
        """Returns the agents of the workflow run or the teammate that a `toolUseResult` names."""
        if result.get("status") == "teammate_spawned":
            return self._agents_by_teammate.get(str(result.get("name")), [])
        return self._agents_by_run.get(str(result.get("runId")), [])

    def _add_metadata(self, agent: str, metadata: Record) -> None:
        if call_id := metadata.get("toolUseId"):
            self._agent_by_call[call_id] = agent
        elif metadata.get("taskKind") == "in_process_teammate":
            self._agents_by_teammate[metadata["name"]].append(agent)
