"""Creates, lists and deletes sessions, and reads their messages and grants."""

from collections.abc import Awaitable, Callable

from wakeline.api_models.base import Page
from wakeline.api_models.requests import CreateSessionRequest
from wakeline.api_models.sessions import (
    ChatMessage,
    CurrentUser,
    GrantInfo,
    GrantScopeInfo,
    MessagePage,
    ProfileInfo,
    SessionInfo,
    WorkspaceInfo,
)
from wakeline.auth.access import AccessControl
from wakeline.auth.authorization import (
    Principal,
    Resource,
    authorize,
    filter_permitted_entries,
    get_owner_filter,
    get_permitted_entry,
)
from wakeline.config import Config
from wakeline.core.concurrency import iterate_cooperatively, split_into_batches
from wakeline.core.grants import Grant
from wakeline.core.ids import generate_id
from wakeline.core.limits import MAX_PAGE_BYTES
from wakeline.core.records import Session
from wakeline.core.time import now_ms, to_datetime
from wakeline.db.database import Database
from wakeline.executions.redactors import restore_previews
from wakeline.projections.sessions import build_chat_messages, build_session_info
from wakeline.redaction.learning import LearnedSecrets
from wakeline.redaction.redactor import Redactor
from wakeline.storage import approvals, retention, sessions

# A prompt or an answer may have 1 MiB.
_TURN_BATCH_SIZE = 25


class SessionService:
    """A `session` argument must come from `AccessControl`. `collect_garbage` removes a deleted session's turns."""

    def __init__(
        self,
        config: Config,
        db: Database,
        access: AccessControl,
        redactor: Redactor,
        collect_garbage: Callable[[], Awaitable[None]],
    ) -> None:
        self._config = config
        self._db = db
        self._access = access
        self._redactor = redactor
        self._collect_garbage = collect_garbage

    def get_current_user(self, principal: Principal) -> CurrentUser:
        """Returns `principal`, with the profiles and workspaces with which they can create a session."""
        config = self._config
        profiles = [
            ProfileInfo(
                name=name,
                agent=profile.agent,
                provider=profile.provider,
                model=profile.model_name,
                approval=profile.approval,
                redaction=profile.redaction or config.archive.redaction,
            )
            for name, profile in filter_permitted_entries(principal, config.profiles).items()
        ]
        workspaces = [
            WorkspaceInfo(name=name, shared=workspace.path is not None, sandboxed=workspace.is_sandboxed)
            for name, workspace in filter_permitted_entries(principal, config.workspaces).items()
        ]
        return CurrentUser(name=principal.name, admin=principal.is_admin, profiles=profiles, workspaces=workspaces)

    async def create_session(self, principal: Principal, request: CreateSessionRequest) -> Session:
        authorize(principal, "create", Resource("session", principal.target_owner))
        profile = get_permitted_entry(principal, "profile", self._config.profiles, request.provider_profile)
        workspace = request.workspace or profile.workspace
        get_permitted_entry(principal, "workspace", self._config.workspaces, workspace)
        learned = LearnedSecrets()
        session = Session(
            id=generate_id("ses"),
            owner=principal.name,
            conversation_id=request.conversation_id or generate_id("cnv"),
            thread_id=generate_id("thr"),
            profile=request.provider_profile,
            workspace=workspace,
            title=request.title and self._redactor.with_learning(learned).mask_text(request.title),
            created_at=now_ms(),
            updated_at=now_ms(),
        )
        return await self._db.write(sessions.create_session, session, learned.unsaved_values)

    async def delete_session(self, principal: Principal, session: Session) -> None:
        authorize(principal, "control", Resource.from_session(session))
        await self._db.write(retention.delete_session, session, principal.name)
        await self._collect_garbage()

    async def list_sessions(self, principal: Principal, offset: int, limit: int) -> Page[SessionInfo]:
        if scoped := principal.scoped_execution:
            page = [await self._access.get_session(principal, scoped.session_id)][offset:] if scoped.session_id else []
        else:
            page = await self._db.read(sessions.list_sessions, get_owner_filter(principal), offset, limit + 1)
        await self._access.audit_reads(principal, (session.owner for session in page[:limit]), "sessions")
        return Page[SessionInfo].from_lookahead(await self.build_session_infos(page), offset, limit)

    async def build_session_infos(self, page: list[Session]) -> list[SessionInfo]:
        """Returns each session with the preview of its first turn."""
        first_turns = await self._db.read(sessions.list_first_turns, [session.id for session in page])
        by_session = {turn.session_id: turn for turn in await restore_previews(self._db, self._redactor, first_turns)}
        return [build_session_info(session, by_session.get(session.id)) for session in page]

    async def list_messages(self, session: Session, after_turn: int, limit: int) -> MessagePage:
        """Returns the messages of up to `limit` turns, or of fewer once they exceed `MAX_PAGE_BYTES`."""
        entries = await self._db.read(sessions.list_turn_entries, session.id, after_turn, limit + 1)
        items: list[ChatMessage] = []
        remaining_bytes, last_turn = MAX_PAGE_BYTES, after_turn
        async for batch in iterate_cooperatively(split_into_batches(entries[:limit], _TURN_BATCH_SIZE)):
            for turn in await self._db.read(sessions.read_turn_contents, session.owner, batch):
                if remaining_bytes <= 0:
                    return MessagePage(items=items, next_after_turn=last_turn)
                items += build_chat_messages(*turn)
                remaining_bytes -= len(turn.prompt or "") + len(turn.answer or "")
                last_turn = turn.entry.number
        return MessagePage(items=items, next_after_turn=last_turn if len(entries) > limit else None)

    async def list_grants(self, session: Session, offset: int, limit: int) -> Page[GrantInfo]:
        grants = await self._db.read(approvals.list_grants, session.id, offset, limit + 1)
        return Page[GrantInfo].from_lookahead(list(map(_build_grant_info, grants)), offset, limit)

    async def revoke_grant(self, principal: Principal, session: Session, grant_id: str) -> None:
        authorize(principal, "control", Resource.from_session(session))
        await self._db.write(approvals.revoke_grant, session, grant_id, principal.name)


def _build_grant_info(grant: Grant) -> GrantInfo:
    return GrantInfo(
        grant_id=grant.id,
        session_id=grant.session_id,
        tool=grant.tool,
        scope=GrantScopeInfo.from_scope(grant.tool, grant.scope),
        granted_by=grant.granted_by,
        execution_id=grant.execution_id,
        request_id=grant.request_id,
        created_at=to_datetime(grant.created_at),
    )
