"""Accepts new turns and their retries, under the submitter's current permissions."""

from functools import partial

import msgspec
from msgspec.structs import replace

from wakeline.api_models.lineage import RetryPlan
from wakeline.api_models.requests import RetryRequest, SendTurnRequest
from wakeline.auth.access import AccessControl
from wakeline.auth.authorization import Principal, get_permitted_entry
from wakeline.config import Config
from wakeline.core.errors import ConflictError, TooLargeError
from wakeline.core.events import ExecutionRequested, RawEvent
from wakeline.core.fault_injection import crash_if_requested
from wakeline.core.ids import generate_id
from wakeline.core.limits import MAX_MESSAGE_BYTES
from wakeline.core.payload import Payload
from wakeline.core.policy import combine_strictest
from wakeline.core.records import Execution, QueueEntry, Session
from wakeline.core.time import now_ms
from wakeline.core.turn_progress import CONTINUES_KEY
from wakeline.db.database import Database
from wakeline.executions.retries import find_resend, plan_unless_resent, require_finished
from wakeline.projections.events import make_payload_preview
from wakeline.redaction.learning import LearnedSecrets
from wakeline.redaction.redactor import Redactor
from wakeline.redaction.truncation import get_byte_size
from wakeline.sessions.turn_retries import TurnRetry, plan_turn_retry
from wakeline.storage import encrypted_values, executions, lineage
from wakeline.storage.executions import NewExecution


class TurnService:
    """Each method needs the `run` permission on the session. A resent request returns its original execution."""

    def __init__(self, config: Config, db: Database, access: AccessControl, redactor: Redactor) -> None:
        self._config = config
        self._db = db
        self._access = access
        self._redactor = redactor

    async def submit_turn(self, principal: Principal, request: SendTurnRequest) -> Execution:
        if (size := get_byte_size(request.message)) > MAX_MESSAGE_BYTES:
            raise TooLargeError(
                "message_too_large", f"A message may be 1 MiB, and this is {size:,} bytes; put it in a file."
            )
        session = await self._access.authorize_session(principal, request.session_id, "run")
        for field, actual, expected in (
            ("conversationId", request.conversation_id, session.conversation_id),
            ("threadId", request.thread_id, session.thread_id),
            ("providerProfile", request.provider_profile, session.profile),
        ):
            if actual not in (None, expected):
                message = f"This session's {field} is {expected}; send that, or create another session."
                raise ConflictError("session_mismatch", message, field=field)
        return await self._submit(principal, session, request.message, request.trace_id)

    async def submit_retry(self, principal: Principal, execution: Execution, request: RetryRequest) -> Execution:
        """Sends the message of `execution` again, as a new turn at the end of its session."""
        session = await self._get_retry_session(principal, execution)
        message = await self._db.read(encrypted_values.read_content, execution.id, "input")
        fingerprint = self._compute_fingerprint(session, message, execution.id)
        retry = await plan_unless_resent(
            partial(find_resend, self._db, session.owner, request.trace_id, fingerprint),
            partial(plan_turn_retry, self._db, execution, from_start=request.from_start),
            confirmed=request.confirm_unknown,
        )
        if isinstance(retry, Execution):
            return retry
        return await self._submit(principal, session, message, request.trace_id, retry)

    async def preview_retry(self, principal: Principal, execution: Execution, *, from_start: bool) -> RetryPlan:
        await self._get_retry_session(principal, execution)
        return (await plan_turn_retry(self._db, execution, from_start=from_start)).build_plan()

    async def _get_retry_session(self, principal: Principal, execution: Execution) -> Session:
        if execution.kind != "turn":
            raise ConflictError(
                "runs_elsewhere",
                f"Execution {execution.id} has kind {execution.kind}, so Wakeline cannot run it again.",
            )
        require_finished(execution)
        return await self._access.authorize_session(principal, execution.session_id or "", "run")

    def _compute_fingerprint(self, session: Session, message: str, retry_of: str | None) -> str:
        """It is keyed, so that a copy of the database does not let anyone test guesses at the message."""
        return self._db.encryptor.compute_mac(msgspec.json.encode([session.id, message, retry_of]))[:32]

    async def _submit(
        self, principal: Principal, session: Session, message: str, trace_id: str | None, retry: TurnRetry | None = None
    ) -> Execution:
        profile = get_permitted_entry(principal, "profile", self._config.profiles, session.profile)
        workspace = get_permitted_entry(principal, "workspace", self._config.workspaces, session.workspace)
        policy = self._config.build_policy(workspace, profile)
        if retry:
            # The message was sent under an earlier policy, and a retry must not record more of it.
            policy = combine_strictest([policy, *(member.policy for member in retry.lineage.members)])
        learned = LearnedSecrets(await self._db.read(encrypted_values.read_learned_secrets, session.id))
        request_event = RawEvent(ExecutionRequested("turn", Payload(message)), now_ms())
        requested = self._redactor.with_learning(learned).redact_event(request_event, policy)
        assert isinstance(requested.event, ExecutionRequested)
        exclusive_path = str(workspace.path) if workspace.path and not workspace.concurrent else None
        draft = Execution(
            id=generate_id("cmd"),
            owner=session.owner,
            trace_id=trace_id or generate_id("trc"),
            kind="turn",
            workspace=session.workspace,
            policy=policy,
            fingerprint=self._compute_fingerprint(session, message, retry.parent.id if retry else None),
            created_at=requested.at,
            session_id=session.id,
            conversation_id=session.conversation_id,
            thread_id=session.thread_id,
            profile=session.profile,
            provider=profile.provider,
            model=profile.model_name,
            preview=make_payload_preview(requested.event.input),
            queue=QueueEntry(exclusive_workspace_path=exclusive_path),
        )
        if retry:
            draft = replace(
                draft,
                root_execution_id=retry.parent.root_execution_id,
                parent_execution_id=retry.parent.id,
                lineage_lock=lineage.make_lock(self._db.encryptor, retry.parent, None),
            )
        checkpoints = {CONTINUES_KEY: msgspec.json.encode(retry.source.id)} if retry and retry.source else {}
        new_execution = NewExecution(draft, [requested], {"input": message}, checkpoints, learned.unsaved_values)
        execution = await self._db.write(executions.submit_execution, new_execution, retry.lineage if retry else None)
        crash_if_requested("accepted")
        return execution
