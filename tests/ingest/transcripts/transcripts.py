"""Builds transcript records in the formats of Codex and Claude Code, and reads them back."""

import json
import uuid

from wakeline.ingest.transcripts.formats import read_import_file
from wakeline.ingest.transcripts.source import ImportState


def format_timestamp(second):
    return f"2020-03-01T09:{second // 60 % 60:02}:{second % 60:02}.000Z"


def write_records(path, records, since=0):
    """Writes `records` as JSON Lines, with timestamps one second apart, starting at second `since`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (
        json.dumps({"timestamp": format_timestamp(second), **record}) + "\n"
        for second, record in enumerate(records, since)
    )
    path.write_text("".join(lines))
    return path


def read_transcript(path):
    """Returns the turns, and the number of skipped records by reason."""
    import_state = ImportState()
    turns = list(read_import_file(path, import_state).turns)
    return turns, {
        reason: skipped.count for reasons in import_state.skipped.values() for reason, skipped in reasons.items()
    }


def list_calls(steps):
    return [call for step in steps for call in step.calls]


def count_output_tokens(steps):
    subagent_tokens = sum(count_output_tokens(call.steps) for call in list_calls(steps))
    return sum(step.usage.output_tokens for step in steps) + subagent_tokens


def summarize_turn(turn):
    """Returns the prompt, (name, status, result) of each call, and the error code or the answer."""
    end = turn.end and (turn.end.error_code or turn.end.text)
    return turn.prompt, [(call.name, call.status, call.result) for call in list_calls(turn.steps)], end


def make_session_meta(thread_id, **extra):
    return {"type": "session_meta", "payload": {"id": thread_id, "model_provider": "openai", **extra}}


def make_event(type, **extra):
    return {"type": "event_msg", "payload": {"type": type, **extra}}


def make_response_item(type, **extra):
    return {"type": "response_item", "payload": {"type": type, **extra}}


def make_completed_item(turn, type, **extra):
    return make_event("item_completed", turn_id=turn, item={"type": type, "id": "item", **extra})


def make_message(role, text, **extra):
    return make_response_item("message", role=role, content=[{"type": "output_text", "text": text}], **extra)


def make_token_count(total):
    info = {"last_token_usage": {"output_tokens": 5}, "total_token_usage": {"output_tokens": total}}
    return make_event("token_count", info=info)


def make_codex_turn(turn_id, prompt, outputs, answer):
    """Each response has 5 output tokens."""
    usage_records = [
        {"type": "token_usage_record", "payload": {"turn_id": turn_id, "usage": {"output_tokens": 5}}},
        make_token_count(5),
    ]
    records = [
        make_event("task_started", turn_id=turn_id),
        make_message("user", "<environment_context>injected</environment_context>"),
        make_message("user", prompt),
        make_completed_item(turn_id, "UserMessage", content=[{"type": "text", "text": prompt}]),
    ]
    for output in outputs:
        records += [
            make_response_item("function_call", name="run", call_id="call", arguments='{"cmd": "make"}'),
            *usage_records,
            make_completed_item(
                turn_id, "CommandExecution", id="call", status="completed", exit_code=0, aggregated_output=output
            ),
            make_response_item("function_call_output", call_id="call", output=f"Output:\n{output}"),
        ]
    answer_records = [
        make_completed_item(turn_id, "AgentMessage", content=[{"type": "Text", "text": answer}]),
        make_message("assistant", answer),
    ]
    return [
        *records,
        *answer_records,
        *usage_records,
        make_event("task_complete", turn_id=turn_id, last_agent_message=answer),
    ]


def make_user_row(content, **extra):
    return {"type": "user", "uuid": str(uuid.uuid4()), "sessionId": "talk", "message": {"content": content}, **extra}


def make_assistant_row(block, id=None, stop="end_turn", model="sonnet", **extra):
    """Each response has 5 output tokens."""
    block = {"type": "text", "text": block} if isinstance(block, str) else block
    usage = {"input_tokens": 1, "cache_read_input_tokens": 2, "output_tokens": 5}
    body = {"id": id or uuid.uuid4().hex, "model": model, "content": [block], "usage": usage, "stop_reason": stop}
    return make_user_row(None) | {"type": "assistant", "message": body, **extra}


def make_tool_use_row(call_id, name="run", id=None, **arguments):
    return make_assistant_row({"type": "tool_use", "id": call_id, "name": name, "input": arguments}, id, "tool_use")


def make_tool_result_row(call_id, content, is_error=False, **extra):
    return make_user_row(
        [{"type": "tool_result", "tool_use_id": call_id, "content": content, "is_error": is_error}], **extra
    )


def make_claude_turn(call_id_prefix, prompt, outputs, answer):
    rows = [make_user_row(prompt, promptSource="user")]
    for index, output in enumerate(outputs):
        call_id = f"{call_id_prefix}-{index}"
        rows += [
            make_assistant_row("Let me see.", call_id, "tool_use"),
            make_tool_use_row(call_id, id=call_id),
            make_tool_result_row(call_id, output),
        ]
    return [*rows, make_assistant_row(answer)]


def write_claude_subagent(transcript, name, call, rows):
    file = transcript.with_suffix("") / f"subagents/agent-{name}.jsonl"
    write_records(file, [row | {"isSidechain": True, "agentId": name} for row in rows])
    file.with_suffix(".meta.json").write_text(json.dumps({"toolUseId": call}))
    return file
