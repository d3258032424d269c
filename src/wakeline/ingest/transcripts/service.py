"""Stores turns that ran elsewhere, each with the events, result and archive of a turn that ran here."""

import asyncio
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from wakeline.api_models.imports import (
    OBSERVATION_MESSAGE,
    UNFINISHED_TURN_CODE,
    ImportedStep,
    ImportedTurn,
    TurnImportResult,
)
from wakeline.config import Config
from wakeline.core import events as e
from wakeline.core.concurrency import iterate_cooperatively, split_into_batches, yield_to_other_tasks
from wakeline.core.events import RawEvent
from wakeline.core.ids import generate_id
from wakeline.core.payload import Payload, TruncatedText
from wakeline.core.records import Execution, Failure, Outcome
from wakeline.core.time import to_timestamp
from wakeline.db.database import Database
from wakeline.projections.archive import build_steps, summarize_steps
from wakeline.projections.events import format_one_line, make_payload_preview
from wakeline.projections.fingerprint import TurnFingerprint, compute_fingerprint
from wakeline.redaction.learning import LearnedSecrets
from wakeline.redaction.redactor import Redactor
from wakeline.runtime.attempt import build_terminal_event
from wakeline.runtime.finalization import ArchiveWriter
from wakeline.storage import archives, encrypted_values, imports
from wakeline.storage.attempts import AttemptSupersededError
from wakeline.storage.imports import ImportedExecution

_WORKSPACE = "default"
_MAX_NAME_CHARS = 200
# Each write blocks all other writes while it runs.
_MAX_CONCURRENT_TURNS, _EVENT_BATCH_SIZE = 10, 200
_SOURCE_NAMES = {"codex": "a Codex rollout", "claude": "a Claude Code transcript", "atif": "an ATIF trajectory"}
_UNFINISHED = Failure(
    UNFINISHED_TURN_CODE, "The transcript ends before this turn does. If it continues, import it again."
)


@dataclass(slots=True)
class _Conversation:
    """`lock` orders the redaction of its turns, so that each is masked with the secrets of the earlier ones."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    learned: LearnedSecrets | None = None


class TurnImporter:
    """Imported turns get the policy of the workspace `default`."""

    def __init__(self, config: Config, db: Database, redactor: Redactor, archive_writer: ArchiveWriter) -> None:
        self._db = db
        self._redactor = redactor
        self._archive_writer = archive_writer
        self._policy = config.build_policy(config.workspaces[_WORKSPACE])

    async def import_turns(self, owner: str, turns: Sequence[ImportedTurn]) -> list[TurnImportResult]:
        """Imports `turns` concurrently, so that they share commits."""
        semaphore = asyncio.Semaphore(_MAX_CONCURRENT_TURNS)
        conversations: defaultdict[str, _Conversation] = defaultdict(_Conversation)

        async def import_limited(turn: ImportedTurn) -> TurnImportResult:
            async with semaphore:
                conversation = conversations[turn.conversation_id] if turn.conversation_id else _Conversation()
                return await self._import_turn(owner, turn, conversation)

        return await asyncio.gather(*map(import_limited, turns))

    async def _import_turn(self, owner: str, turn: ImportedTurn, conversation: _Conversation) -> TurnImportResult:
        # The prefix is keyed, since a source without ids identifies a turn by its content.
        prefix = "imp_" + self._db.encryptor.compute_mac(f"import:{turn.source}:{turn.id}".encode())[:24]
        async with conversation.lock:
            fingerprint = await compute_fingerprint(turn)
            target = await self._db.read(imports.choose_target, owner, prefix, turn.prompt, fingerprint)
            if isinstance(target, TurnImportResult):
                return target
            conversation.learned = conversation.learned or await self._load_learned_secrets(owner, turn)
            redacted = await self._redact_turn(owner, turn, prefix, fingerprint, conversation.learned)
        leading_events = redacted.events[:-1]
        if is_staged := len(leading_events) > _EVENT_BATCH_SIZE:
            for index, batch in enumerate(split_into_batches(leading_events, _EVENT_BATCH_SIZE)):
                await self._db.write(imports.stage_events, redacted.draft, batch, is_first=not index)
                await yield_to_other_tasks()
        result, ref = await self._db.write(imports.import_turn, redacted, is_staged=is_staged)
        # Another import may have replaced the turn already.
        with contextlib.suppress(AttemptSupersededError):
            if ref and (checksum := (await self._archive_writer.write_archive(ref)).checksum):
                await self._db.write(archives.mark_stored, ref, checksum)
        return result

    async def _load_learned_secrets(self, owner: str, turn: ImportedTurn) -> LearnedSecrets:
        if not (conversation_id := self._sanitize_name(turn.conversation_id)):
            return LearnedSecrets()
        scope_id = encrypted_values.get_conversation_scope_id(owner, conversation_id)
        return LearnedSecrets(await self._db.read(encrypted_values.read_learned_secrets, scope_id))

    async def _redact_turn(
        self, owner: str, turn: ImportedTurn, prefix: str, fingerprint: TurnFingerprint, learned: LearnedSecrets
    ) -> ImportedExecution:
        redactor, policy = self._redactor.with_learning(learned), self._policy
        events = [redactor.redact_event(event, policy) async for event in iterate_cooperatively(_build_events(turn))]
        outcome = self._build_outcome(turn, fingerprint.last_at, redactor)
        events.append(redactor.redact_event(RawEvent(build_terminal_event(outcome), fingerprint.last_at), policy))
        requested = events[0]
        assert isinstance(requested.event, e.ExecutionRequested)
        draft = Execution(
            id=generate_id("cmd"),
            owner=owner,
            trace_id=prefix,
            kind="import",
            workspace=_WORKSPACE,
            policy=policy,
            fingerprint=prefix,
            created_at=requested.at,
            started_at=requested.at,
            conversation_id=self._sanitize_name(turn.conversation_id),
            provider=self._sanitize_name(turn.provider),
            model=self._sanitize_name(turn.model),
            preview=make_payload_preview(requested.event.input),
        )
        summary = summarize_steps(build_steps(events))
        return ImportedExecution(draft, turn.prompt, events, outcome, summary, fingerprint, learned.values)

    def _build_outcome(self, turn: ImportedTurn, at: int, redactor: Redactor) -> Outcome:
        if (end := turn.end) is None:
            return Outcome("failed", at, error=_UNFINISHED)
        if end.error_code is None:
            return Outcome("completed", at, end.text)
        return Outcome(end.status, at, error=redactor.redact_failure(end.error_code, end.text, self._policy.redaction))

    def _sanitize_name(self, text: str | None) -> str | None:
        masked = text and self._redactor.mask_text(text, is_identifier=True).replace("\0", " ")
        return masked and format_one_line(masked, _MAX_NAME_CHARS)


def _build_events(turn: ImportedTurn) -> Iterator[RawEvent]:
    """Yields all events but the terminal one."""
    started_at = to_timestamp(turn.started_at)
    yield RawEvent(e.ExecutionRequested("import", Payload(turn.prompt)), started_at)
    yield RawEvent(e.LogMessage("INFO", f"Imported from {_SOURCE_NAMES[turn.source]}"), started_at)
    yield from _build_step_events(turn.steps, started_at, None, itertools.count(1))


def _build_step_events(
    steps: list[ImportedStep], previous_at: int, parent: str | None, iterations: Iterator[int]
) -> Iterator[RawEvent]:
    for step in steps:
        iteration, at = next(iterations), to_timestamp(step.at)
        text, usage = Payload(step.text) if step.text else None, e.Usage(**dict(step.usage))
        yield RawEvent(e.ModelResponded(iteration, max(at - previous_at, 0), usage, text, parent), at)
        previous_at = at
        for number, call in enumerate(step.calls, 1):
            key, started_at = f"{iteration}.{number}", to_timestamp(call.started_at)
            ended_at = max(started_at, to_timestamp(call.finished_at or call.started_at))
            raw, arguments = call.result, Payload(call.arguments)
            result = Payload(raw if isinstance(raw, str) else TruncatedText(raw.head, raw.tail, raw.size, raw.scant))
            yield RawEvent(e.ToolCalled(key, iteration, call.id, call.name, arguments, parent), started_at)
            yield from _build_step_events(call.steps, started_at, key, iterations)
            yield RawEvent(e.ToolFinished(key, call.name, call.status, ended_at - started_at, result), ended_at)
            previous_at = max(previous_at, ended_at)
        for observation in step.observations:
            yield RawEvent(e.LogMessage("INFO", OBSERVATION_MESSAGE, Payload(observation)), previous_at)
