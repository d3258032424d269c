"""The contents of ACP session updates: tool calls, subagents and content blocks."""

import difflib
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from wakeline.agents.external.acp.transport import Json, to_text
from wakeline.core.status import CallStatus

# A tool name is stored without redaction, so a title that may quote the call's arguments must not become one.
_BARE_NAME = re.compile(r"[A-Za-z_]{1,64}")
_FIELD_TYPES = {"name": str, "title": str, "kind": str, "status": str, "content": list}
# A diff takes quadratic time, and a larger one would block the event loop.
_MAX_DIFF_LINES = 2_000
_STATUSES: dict[object, CallStatus] = {"end_turn": "success", None: "success", "cancelled": "canceled"}
_MARKDOWN_PUNCTUATION = re.compile(r"[\\\[\]<>`*]")


@dataclass
class AcpCall:
    """The merged state of a tool call. Each update has only the changed fields, and its output is cumulative."""

    id: str
    session_id: str
    fields: Json = field(default_factory=dict)
    diffs: list[Json] = field(default_factory=list)
    name: str = ""
    is_recorded: bool = False
    recorded_input: Any = None

    def merge_update(self, update: Json) -> None:
        changes = {key: value for key, value in update.items() if value is not None}
        self.fields |= {key: changes[key] for key in changes if isinstance(changes[key], _FIELD_TYPES.get(key, object))}
        # New content replaces the old, and the result of an edit seldom repeats its diff.
        blocks = (block for block in self.fields.get("content", ()) if isinstance(block, dict))
        self.diffs = [block for block in blocks if block.get("type") == "diff"] or self.diffs
        if not self.name:
            title = self.fields.get("title", "")
            self.name = self.fields.get("name") or (title if _BARE_NAME.fullmatch(title) else "")
            self.name = self.name or self.fields.get("kind", "other")

    @property
    def is_unnamed(self) -> bool:
        """Whether `name` is only the call's `kind`, which different tools share."""
        return self.name in ("other", self.fields.get("kind"))

    @property
    def is_finished(self) -> bool:
        return self.fields.get("status") in ("completed", "failed")

    @property
    def arguments(self) -> Any:
        description = {key: self.fields[key] for key in ("title", "locations", "content") if key in self.fields}
        return self.fields.get("rawInput") or description

    @property
    def output(self) -> str:
        texts = filter(None, map(_get_block_text, self.fields.get("content", ())))
        text = to_text("\n".join(texts) or self.fields.get("rawOutput", ""))
        return "\n".join(filter(None, [text, *map(_format_patch, self.diffs)]))


def _get_block_text(block: Any) -> str:
    match block:
        case {"content": {"text": str(text)} | {"resource": {"text": str(text)}} | {"uri": str(text)}}:
            return text
        case {"content": {"type": str(kind)}}:
            return f"[{kind}]"
    return ""


def _format_patch(diff: Json) -> str:
    path, old_text, new_text = (to_text(diff.get(key) or "") for key in ("path", "oldText", "newText"))
    if max(old_text.count("\n"), new_text.count("\n")) > _MAX_DIFF_LINES:
        return f"{path} now reads:\n{new_text}"
    return "\n".join(difflib.unified_diff(old_text.splitlines(), new_text.splitlines(), path, path, lineterm=""))


@dataclass
class Subagent:
    """A child session from a `subagent_update`, which patches `fields`. It may get more work in a later turn."""

    parent_session_id: str
    fields: Json = field(default_factory=dict)

    @property
    def state(self) -> Json:
        state = self.fields.get("state")
        return state if isinstance(state, dict) else {}

    @property
    def is_idle(self) -> bool:
        return self.state.get("state") == "idle"

    @property
    def arguments(self) -> Json:
        return {key: self.fields[key] for key in ("title", "description") if self.fields.get(key)}

    def get_outcome(self, last_message: str) -> tuple[CallStatus, str]:
        error = to_text(self.state.get("error") or "")
        stop_reason = self.state.get("stopReason") and str(self.state["stopReason"])
        return _STATUSES.get(stop_reason, "failure"), "\n".join(filter(None, [last_message, error]))


def render_block(block: Any) -> str:
    """Renders a content `block` as Markdown, with binary content as a data URI. An unknown block renders as ""."""
    match block:
        case {"text": str(text)}:
            return text
        case {"resource": {"uri": str(uri), "text": str(text)}}:
            fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
            return f"\n\n{_format_link(uri, uri)}\n{fence}\n{text}\n{fence}\n\n"
        case {"resource": {"uri": str(uri), "blob": str(data)} as resource}:
            return _format_link(uri, f"data:{resource.get('mimeType') or 'application/octet-stream'};base64,{data}")
        case {"type": str(kind), "mimeType": str(mime_type), "data": str(data)} if data:
            link = _format_link(kind, f"data:{mime_type};base64,{data}")
            return f"!{link}" if kind == "image" else link
        case {"uri": str(uri)}:
            return _format_link(str(block.get("title") or block.get("name") or uri), uri)
    return ""


def _format_link(label: str, uri: str) -> str:
    escaped_label = _MARKDOWN_PUNCTUATION.sub(r"\\\g<0>", " ".join(label.split()))
    return f"[{escaped_label}]({quote(uri, safe=':/?#@!$&*+,;=%', errors='replace')})"
