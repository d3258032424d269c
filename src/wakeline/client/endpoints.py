"""`Client`: one method for each endpoint of the HTTP API."""

import gzip
import uuid
from collections.abc import Iterator
from datetime import date, datetime
from typing import Any, Literal
from urllib.parse import quote

from wakeline.api_models.base import Page
from wakeline.api_models.executions import (
    AcceptedExecution,
    ExecutionDetail,
    ExecutionInfo,
    ExecutionInspection,
    TurnResult,
)
from wakeline.api_models.imports import ImportRequest, ImportResponse, SpanImportResult, TurnImportResult
from wakeline.api_models.lineage import RetryPlan
from wakeline.api_models.reports import AuditEntryInfo, PendingApproval, UsageGrouping, UsageReport, WorkspaceDiff
from wakeline.api_models.sessions import ChatMessage, CurrentUser, GrantInfo, MessagePage, SessionInfo, SessionResponse
from wakeline.api_models.streaming import ChunkFrame, EventFrame, TraceSnapshot
from wakeline.api_models.traces import LogPage, TraceEvent, TracePage
from wakeline.api_models.workflows import IterationPage, IterationStatus, StoredWorkflow, WorkflowInfo, WorkflowOutline
from wakeline.client.transport import BaseClient
from wakeline.core.audit import AuditAction
from wakeline.core.events import LogLevel
from wakeline.core.limits import MAX_TRACE_PAGE_SIZE, MAX_WAIT_SECONDS
from wakeline.core.status import ApprovalScope, ExecutionStatus, Verdict

Definition = str | dict[str, Any]


class Client(BaseClient):
    """A synchronous client for the HTTP API. Methods raise `ApiError`, and every `id` is a traceId or an executionId.

    `url` and `api_key` default to `WAKELINE_URL` and `WAKELINE_API_KEY`. An admin can pass `owner` to address that
    user's records.
    """

    def me(self) -> CurrentUser:
        """Returns the caller, and the profiles and workspaces that they may use."""
        return self._get(CurrentUser, "/v1/me")

    def create_session(
        self,
        profile: str,
        *,
        workspace: str | None = None,
        title: str | None = None,
        conversation_id: str | None = None,
    ) -> SessionInfo:
        """Creates a session with `profile`. `workspace` defaults to the profile's."""
        body = {"providerProfile": profile, "workspace": workspace, "title": title, "conversationId": conversation_id}
        return self._request_model(SessionResponse, "POST", "/v1/agent/sessions", body).session

    def session(self, session_id: str) -> SessionInfo:
        """Returns the session with the id `session_id`."""
        return self._get(SessionResponse, _build_session_path(session_id)).session

    def sessions(self, *, offset: int = 0, limit: int = 100) -> Page[SessionInfo]:
        """Returns one page of sessions, most recently used first."""
        return self._get(Page[SessionInfo], "/v1/agent/sessions", offset=offset, limit=limit)

    def messages(self, session_id: str) -> Iterator[ChatMessage]:
        """Yields each turn's exact prompt and, if it completed, its reply."""
        after_turn: int | None = 0
        while after_turn is not None:
            page = self._get(MessagePage, f"{_build_session_path(session_id)}/messages", afterTurn=after_turn)
            yield from page.items
            after_turn = page.next_after_turn

    def delete_session(self, session_id: str) -> None:
        """Deletes a session with its turns, archives and private directory."""
        self._request("DELETE", _build_session_path(session_id))

    def list_grants(self, session_id: str, *, offset: int = 0, limit: int = 100) -> Page[GrantInfo]:
        """Returns one page of the grants, which approve calls for the rest of the session, oldest first."""
        path = f"{_build_session_path(session_id)}/grants"
        return self._get(Page[GrantInfo], path, offset=offset, limit=limit)

    def revoke_grant(self, session_id: str, grant_id: str) -> None:
        """Revokes a grant, so that the calls that it covered need approval again."""
        self._request("DELETE", f"{_build_session_path(session_id)}/grants/{_quote_segment(grant_id)}")

    def send(self, session: SessionInfo, message: str, *, trace_id: str | None = None) -> AcceptedExecution:
        """Sends `message` as a turn of `session`, and returns once it is stored. Reusing `trace_id` is idempotent."""
        body = {
            "message": message,
            "sessionId": session.session_id,
            "conversationId": session.conversation_id,
            "threadId": session.thread_id,
            "providerProfile": session.provider_profile,
        }
        return self._start_execution("/v1/agent/chat", body, trace_id)

    def result(self, id: str, *, wait: float = 0) -> TurnResult:
        """Returns the current result, after waiting up to `wait` seconds for the execution to end."""
        return self._get(TurnResult, _build_chat_path("result", id), wait=wait, retryable=wait > 0)

    def wait(self, id: str) -> TurnResult:
        """Returns the final result. It has no timeout, and continues across a restart of the server."""
        while (result := self.result(id, wait=MAX_WAIT_SECONDS)).terminal_evidence is None:
            pass
        return result

    def events(self, result: TurnResult) -> list[TraceEvent]:
        """Returns all events of `result`, and fetches the trace only if `result` omits some."""
        if result.runner_trace.events_compacted:
            return self.trace(result.execution_id).events
        return result.runner_trace.events

    def trace_page(
        self, id: str, *, after_seq: int = 0, limit: int = MAX_TRACE_PAGE_SIZE, node: str | None = None
    ) -> TracePage:
        """Returns up to `limit` events after `after_seq`, and their rows. `node` selects one node or iteration."""
        return self._get(TracePage, _build_chat_path("trace", id), afterSeq=after_seq, limit=limit, node=node)

    def trace(self, id: str, *, node: str | None = None) -> TracePage:
        """Returns the whole trace as one page, with the latest version of each row."""
        pages = [self.trace_page(id, node=node)]
        while (after_seq := pages[-1].next_after_seq) is not None:
            pages.append(self.trace_page(pages[0].execution_id, after_seq=after_seq, node=node))
        merged = {
            "events": [event for page in pages for event in page.events],
            "rows": list({row.row_id: row for page in pages for row in page.rows}.values()),
            "unlisted_rows": [row for page in pages for row in page.unlisted_rows],
            "noise_event_count": sum(page.noise_event_count for page in pages),
        }
        return pages[-1].model_copy(update=merged)

    def snapshot(self, id: str) -> TraceSnapshot:
        """Returns the latest rows, and the `cursor` to pass to `follow` as `after_seq`."""
        return self._get(TraceSnapshot, f"{_build_execution_path(id)}/trace-snapshot")

    def follow(self, id: str, *, after_seq: int = 0) -> Iterator[EventFrame | ChunkFrame]:
        """Yields frames until the execution ends, with no gaps or duplicates across reconnections and restarts."""
        inspection = self._get(ExecutionInspection, _build_chat_path("inspect", id), retryable=True)
        if inspection.terminal_evidence and inspection.terminal_evidence.seq <= after_seq:
            return
        offsets: dict[str | None, int] = {}
        for frame in self._receive_frames(inspection.execution_id, after_seq):
            if isinstance(frame, EventFrame):
                if frame.event_type == "attempt.started":
                    offsets.clear()
                elif frame.ends_stream:
                    offsets.pop(frame.node_id, None)
                yield frame
            # After a reconnection the server resends the text so far, so the part already yielded is dropped.
            elif content := frame.content[(offset := offsets.get(frame.node_id, 0)) - frame.offset :]:
                offsets[frame.node_id] = offset + len(content)
                yield frame.model_copy(update={"content": content, "offset": offset})

    def inspect(self, id: str) -> ExecutionInspection:
        """Returns an execution's ids, attempts, terminal evidence, retention and archive state."""
        return self._get(ExecutionInspection, _build_chat_path("inspect", id))

    def execution(self, id: str, *, wait: float = 0) -> ExecutionDetail:
        """Returns an execution with its outputs and nodes, after waiting up to `wait` seconds for it to end."""
        return self._get(ExecutionDetail, _build_execution_path(id), wait=wait, retryable=wait > 0)

    def executions(
        self,
        view: Literal["active", "history"] | None = None,
        *,
        status: ExecutionStatus | None = None,
        session_id: str | None = None,
        workflow_id: str | None = None,
        has_failed_iterations: bool | None = None,
        search: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        offset: int = 0,
        limit: int = 50,
    ) -> Page[ExecutionInfo]:
        """Returns one page of the executions that match every filter, newest first.

        `view` selects the unfinished (`active`) or finished (`history`) ones. A naive `since` or `until` is local time.
        """
        return self._get(
            Page[ExecutionInfo],
            f"/executions/{_quote_segment(view)}" if view else "/executions",
            status=status,
            sessionId=session_id,
            workflowId=workflow_id,
            hasFailedIterations=has_failed_iterations,
            q=search,
            since=_format_time(since),
            until=_format_time(until),
            offset=offset,
            limit=limit,
        )

    def logs(self, id: str, *, level: LogLevel = "DEBUG", offset: int = 0, limit: int = MAX_TRACE_PAGE_SIZE) -> LogPage:
        """Returns one page of the log lines at `level` or above."""
        return self._get(LogPage, f"{_build_execution_path(id)}/logs", level=level, offset=offset, limit=limit)

    def archive(self, ref: str, *, mode: str = "summary", from_step: int = 1) -> dict[str, Any]:
        """Returns a projection of the archive `ref`. `mode` is `summary`, `tool_calls` or `detail`."""
        response = self._request("GET", f"/executions/archives/{_quote_segment(ref)}", mode=mode, from_step=from_step)
        return dict(response.json())

    def export(self, id: str, *, format: str = "json") -> str:
        """Returns the whole trace and its archives. `format` is `json`, `markdown` or `atif`."""
        return self._request("GET", f"{_build_execution_path(id)}/export", format=format).text

    def import_turns(self, turns: ImportRequest | bytes) -> list[TurnImportResult]:
        """Imports turns from a request or its JSON encoding, and returns one result for each."""
        body = turns if isinstance(turns, bytes) else turns.model_dump_json().encode()
        return self._request_model(ImportResponse, "POST", "/v1/imports", body, retryable=True).items

    def import_spans(self, otlp: bytes, *, final: bool = True) -> SpanImportResult:
        """Imports an OTLP JSON document. `final` declares that its traces will get no more spans."""
        response = self._request("POST", "/v1/traces", gzip.compress(otlp, 1), retryable=True, final=final)
        partial_success = response.json().get("partialSuccess")
        return SpanImportResult(
            traces=int(response.headers["Wakeline-New-Traces"]),
            spans=int(response.headers["Wakeline-New-Spans"]),
            rejection_message=partial_success
            and f"{partial_success['rejectedSpans']} spans were rejected. {partial_success['errorMessage']}",
        )

    def diff(self, id: str) -> WorkspaceDiff:
        """Returns the changes that a turn made in a git workspace."""
        return self._get(WorkspaceDiff, f"{_build_execution_path(id)}/diff")

    def approvals(self, *, offset: int = 0, limit: int = 100) -> Page[PendingApproval]:
        """Returns one page of the approval requests that wait for the caller, oldest first."""
        return self._get(Page[PendingApproval], "/approvals", offset=offset, limit=limit)

    def usage(self, by: UsageGrouping = "day", *, since: date | None = None, until: date | None = None) -> UsageReport:
        """Returns execution counts, tokens and cost, grouped by `by`. `since` and `until` are inclusive UTC days."""
        return self._get(UsageReport, "/usage", by=by, since=since and str(since), until=until and str(until))

    def audit(
        self,
        *,
        actor: str | None = None,
        action: AuditAction | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        offset: int = 0,
        limit: int = 100,
    ) -> Page[AuditEntryInfo]:
        """Returns one page of audit entries, newest first. A naive `since` or `until` is local time."""
        query = {"actor": actor, "action": action, "since": _format_time(since), "until": _format_time(until)}
        return self._get(Page[AuditEntryInfo], "/audit", **query, offset=offset, limit=limit)

    def cancel(self, id: str) -> ExecutionDetail:
        """Cancels an execution and terminates its processes. It is idempotent."""
        return self._request_model(ExecutionDetail, "POST", f"{_build_execution_path(id)}/cancel")

    def pause(self, id: str) -> ExecutionDetail:
        """Pauses an execution before its next step."""
        return self._request_model(ExecutionDetail, "POST", f"{_build_execution_path(id)}/pause")

    def resume(self, id: str) -> ExecutionDetail:
        """Resumes a paused execution."""
        return self._request_model(ExecutionDetail, "POST", f"{_build_execution_path(id)}/resume")

    def decide(
        self, id: str, request_id: str, decision: Verdict, *, scope: ApprovalScope = "once", reason: str | None = None
    ) -> ExecutionDetail:
        """Approves or rejects the approval request `request_id`. `scope="session"` also creates its grant."""
        body = {"requestId": request_id, "decision": decision, "scope": scope, "reason": reason}
        return self._request_model(ExecutionDetail, "POST", f"{_build_execution_path(id)}/approve", body)

    def run(
        self,
        definition: Definition | None = None,
        inputs: dict[str, Any] | None = None,
        *,
        workflow_id: str | None = None,
        workspace: str | None = None,
        trace_id: str | None = None,
    ) -> AcceptedExecution:
        """Starts the workflow in `definition`, or the stored workflow `workflow_id`, with `inputs`."""
        body = {"definition": definition, "workflowId": workflow_id, "inputs": inputs or {}, "workspace": workspace}
        return self._start_execution("/executions", body, trace_id)

    def retry(self, id: str, *, from_start: bool = False, confirm_unknown: bool = False) -> AcceptedExecution:
        """Starts a retry as a new execution.

        `from_start` reuses nothing. `confirm_unknown` also repeats the steps whose outcome is unknown.
        """
        body = {"fromStart": from_start, "confirmUnknown": confirm_unknown}
        return self._start_execution(f"{_build_execution_path(id)}/retry", body)

    def plan_retry(self, id: str, *, from_start: bool = False) -> RetryPlan:
        """Returns what `retry` would reuse, run and need confirmed. It starts nothing."""
        return self._get(RetryPlan, f"{_build_execution_path(id)}/retry-plan", fromStart=from_start)

    def rerun(
        self, id: str, loop: str, index: int, *, from_start: bool = False, confirm_unknown: bool = False
    ) -> AcceptedExecution:
        """Runs iteration `index` of the loop at the path `loop` as a new execution.

        The options are those of `retry`.
        """
        body = {"fromStart": from_start, "confirmUnknown": confirm_unknown}
        return self._start_execution(f"{_build_iterations_path(id, loop)}/{index}/rerun", body)

    def iterations(
        self, id: str, loop: str, *, status: IterationStatus | None = None, offset: int = 0, limit: int = 100
    ) -> IterationPage:
        """Returns one page of the started iterations of the loop at the path `loop`."""
        return self._get(IterationPage, _build_iterations_path(id, loop), status=status, offset=offset, limit=limit)

    def get_output(self, id: str, path: str) -> Any:
        """Returns the exact output of a completed node or iteration, such as `each`, `each.3` or `each.3.fetch`."""
        return self._request("GET", f"{_build_execution_path(id)}/outputs/{_quote_segment(path)}").json()

    def check_workflow(self, definition: Definition) -> WorkflowOutline:
        """Validates `definition` and returns its outline. It stores nothing."""
        return self._request_model(WorkflowOutline, "POST", "/v1/workflow-check", {"definition": definition})

    def put_workflow(
        self, definition: Definition, *, workflow_id: str | None = None, expected_version: int | None = None
    ) -> StoredWorkflow:
        """Stores `definition` as a new version of `workflow_id`, which defaults to its name.

        With `expected_version`, raises a 409 `version_conflict` unless that is the newest version (0: none yet).
        """
        path = f"/workflows/{_quote_segment(workflow_id)}" if workflow_id else "/workflows"
        body = {"definition": definition, "expectedVersion": expected_version}
        return self._request_model(StoredWorkflow, "PUT", path, body)

    def workflow(self, workflow_id: str, *, version: int | None = None) -> StoredWorkflow:
        """Returns a stored workflow at `version`, or at its newest version."""
        return self._get(StoredWorkflow, f"/workflows/{_quote_segment(workflow_id)}", version=version)

    def workflows(self, *, offset: int = 0, limit: int = 100) -> Page[WorkflowInfo]:
        """Returns one page of the stored workflows."""
        return self._get(Page[WorkflowInfo], "/workflows", offset=offset, limit=limit)

    def delete_workflow(self, workflow_id: str) -> None:
        """Deletes every version of a stored workflow. Its executions are kept."""
        self._request("DELETE", f"/workflows/{_quote_segment(workflow_id)}")

    def pin(self, id: str) -> ExecutionDetail:
        """Suspends the expiry of an execution's trace and archives."""
        return self._request_model(ExecutionDetail, "POST", f"{_build_execution_path(id)}/pin")

    def unpin(self, id: str) -> ExecutionDetail:
        """Lets an execution's trace and archives expire again, after 24 hours at the earliest."""
        return self._request_model(ExecutionDetail, "DELETE", f"{_build_execution_path(id)}/pin")

    def delete(self, id: str) -> None:
        """Deletes an execution with its result, trace and archives."""
        self._request("DELETE", _build_execution_path(id))

    def _start_execution(self, path: str, body: dict[str, Any], trace_id: str | None = None) -> AcceptedExecution:
        """Posts `body` with a traceId, which makes the request idempotent and therefore retryable."""
        body = body | {"traceId": trace_id or f"trc_{uuid.uuid4().hex[:24]}"}
        return self._request_model(AcceptedExecution, "POST", path, body, retryable=True)


def _format_time(time: datetime | None) -> str | None:
    return time.astimezone().isoformat() if time else None


def _quote_segment(text: str) -> str:
    """Encodes any `text` as exactly one path segment."""
    return quote(text, safe="").replace(".", "%2E") or "%20"


def _build_chat_path(endpoint: str, id: str) -> str:
    return f"/v1/agent/chat/{endpoint}/{_quote_segment(id)}"


def _build_session_path(session_id: str) -> str:
    return f"/v1/agent/sessions/{_quote_segment(session_id)}"


def _build_iterations_path(id: str, loop: str) -> str:
    return f"{_build_execution_path(id)}/containers/{_quote_segment(loop)}/iterations"


def _build_execution_path(id: str) -> str:
    return f"/executions/{_quote_segment(id)}"
