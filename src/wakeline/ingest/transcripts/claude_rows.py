"""Classifies the rows of a Claude Code transcript, in which generated text often has the user's or the model's role."""

import re

from wakeline.api_models.imports import ImportedCall, ImportedUsage
from wakeline.core.status import CallStatus
from wakeline.ingest.transcripts.source import Record, format_content

_INTERRUPTION = "[Request interrupted by user"
_RESUMPTION = "Your response above was cut off"
_REJECTION = "The user doesn't want to proceed"
_NOTIFICATION = "<task-notification>"
_LOCAL_COMMAND_PREFIXES = ("<local-command-", "<bash-input>", "<bash-stdout>", "<bash-stderr>")
_AGENT_MESSAGE = re.compile(
    r"(?:(?:Another Claude|A peer) session sent a message[^\n]*\n)?<(?:teammate|agent|cross-session)-message[ >]"
)
_SENDER = re.compile(r"""<(?:teammate|agent)-message (?:[^<>]* )?(?:teammate_id|from)="([^"@]+)""")
_INJECTED = re.compile(r"\s*<(system-reminder|ide_opened_file|ide_selection)>")


def list_blocks(row: Record) -> list[Record]:
    content = row["message"]["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def extract_tag_text(name: str, text: str) -> str:
    return text.partition(f"<{name}>")[2].partition(f"</{name}>")[0]


def is_interruption(row: Record, text: str) -> bool:
    return text.startswith(_INTERRUPTION) and "promptSource" not in row


def is_resumption(row: Record, text: str) -> bool:
    """Whether `row` resumes a broken stream. The response before it wrongly reports that it ended its turn."""
    return bool(row.get("isMeta")) and text.startswith(_RESUMPTION)


def is_notification(row: Record, text: str) -> bool:
    origin = (row.get("origin") or {}).get("kind")
    return origin == "task-notification" if origin else text.startswith(_NOTIFICATION)


def is_agent_message(row: Record, text: str) -> bool:
    """Whether a teammate, a subagent or another session wrote `text`, which has the user's role."""
    return (row.get("origin") or {}).get("kind") != "human" and bool(_AGENT_MESSAGE.match(text))


def list_senders(text: str) -> list[str]:
    """Returns the agent names in an agent message, without their `@team` suffix. One row may hold several."""
    return _SENDER.findall(text)


def get_target_agent_name(call: ImportedCall, result: Record) -> str | None:
    """Returns the name of the agent that `call` started or sent a message to. `result` is its `toolUseResult`."""
    if result.get("status") == "teammate_spawned":
        return str(result["name"])
    if call.name == "SendMessage":
        return str(call.arguments.get("to") or call.arguments.get("recipient")).partition("@")[0]
    return str(call.arguments.get("name") or result["agentId"]) if "agentId" in result else None


def parse_slash_command(text: str) -> str | None:
    """Returns the slash command in `text` as the user typed it, or None."""
    name = extract_tag_text("command-name", text) if text.startswith("<command-") else ""
    return f"{name} {extract_tag_text('command-args', text)}".strip() if name else None


def get_prompt(row: Record) -> str | None:
    """Returns the text that the user wrote in `row`, or None if the program generated it or handled it locally."""
    if row.get("isMeta") or row.get("isCompactSummary") or row.get("rowSource") == "harness":
        return None
    blocks = list_blocks(row)
    user_blocks = [block for block in blocks if not _is_injected(block.get("text", ""))]
    text = format_content(user_blocks or (blocks if "promptSource" in row else []))
    return None if not text or text.startswith(_LOCAL_COMMAND_PREFIXES) else text


def get_queued_prompt(row: Record) -> str | None:
    """Returns what the user added while a turn ran, if `row` is the attachment that holds it."""
    attachment = row.get("attachment", {})
    if attachment.get("commandMode") != "prompt":
        return None
    text = format_content(attachment["prompt"])
    return None if is_agent_message(attachment, text) else text


def _is_injected(text: str) -> bool:
    match = _INJECTED.match(text)
    return bool(match and text.rstrip().endswith(f"</{match[1]}>"))


def get_call_status(row: Record, result: Record) -> CallStatus:
    if row.get("toolCallEnded") == "stopped_during_run":
        return "canceled"
    if not result.get("is_error"):
        return "success"
    is_rejected = row.get("toolDenialKind") or format_content(result.get("content")).startswith(_REJECTION)
    return "rejected" if is_rejected else "failure"


def parse_usage(tokens: Record) -> ImportedUsage:
    cache_read, cache_write = tokens.get("cache_read_input_tokens") or 0, tokens.get("cache_creation_input_tokens") or 0
    return ImportedUsage(
        input_tokens=(tokens.get("input_tokens") or 0) + cache_read + cache_write,
        output_tokens=tokens.get("output_tokens") or 0,
        cache_read_tokens=cache_read,
        cache_write_tokens=cache_write,
    )
