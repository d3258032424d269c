"""Builds the API responses that describe sessions, their messages, runs and run commands."""

from wakeline.api_models.executions import CommandInfo, CommandPayload, RunInfo
from wakeline.api_models.sessions import ChatMessage, PromptPreview, SessionInfo
from wakeline.core.records import Execution, Run, Session, TurnEntry
from wakeline.core.time import to_datetime


def build_session_info(session: Session, first_turn: Execution | None = None) -> SessionInfo:
    preview = None
    if first_turn and first_turn.preview:
        preview = PromptPreview(trace_id=first_turn.trace_id, text=first_turn.preview)
    return SessionInfo(
        session_id=session.id,
        conversation_id=session.conversation_id,
        thread_id=session.thread_id,
        provider_profile=session.profile,
        workspace=session.workspace,
        title=session.title,
        preview=preview,
        owner=session.owner,
        run_id=session.run_id,
        turn_count=session.turn_count,
        last_trace_id=session.last_trace_id,
        created_at=to_datetime(session.created_at),
        updated_at=to_datetime(session.updated_at),
    )


def build_chat_messages(
    turn: TurnEntry, execution: Execution | None, prompt: str | None, answer: str | None
) -> list[ChatMessage]:
    """Returns the user's message of `turn`, followed by the assistant's if it finished with an answer."""
    user_message = ChatMessage(role="user", content=prompt, turn=turn.number, trace_id=turn.trace_id)
    if execution is None:
        return [user_message]
    user_message.execution_id, user_message.status = execution.id, execution.status
    user_message.created_at = to_datetime(execution.created_at)
    if answer is None or execution.finished_at is None:
        return [user_message]
    answer_fields = {"role": "assistant", "content": answer, "created_at": to_datetime(execution.finished_at)}
    return [user_message, user_message.model_copy(update=answer_fields)]


def build_run_info(run: Run) -> RunInfo:
    return RunInfo(
        run_id=run.id,
        session_id=run.session_id,
        owner=run.owner,
        status="canceled" if run.canceled else "open",
        command_count=run.last_command_seq,
        last_event_seq=run.last_event_seq,
        created_at=to_datetime(run.created_at),
    )


def build_command_info(execution: Execution, message: str | None) -> CommandInfo:
    return CommandInfo(
        seq=execution.seq,
        command_id=execution.id,
        run_id=execution.run_id,
        idempotency_key=execution.trace_id,
        payload=CommandPayload(
            trace_id=execution.trace_id,
            conversation_id=execution.conversation_id,
            session_id=execution.session_id,
            thread_id=execution.thread_id,
            provider_profile=execution.profile,
            message=message,
        ),
        status=execution.status,
        created_at=to_datetime(execution.created_at),
    )
