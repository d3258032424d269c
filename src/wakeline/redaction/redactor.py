"""Redacts events, payloads, errors and streams: masks their secrets first, then truncates them."""

import contextlib
from collections.abc import Callable, Iterable
from copy import copy
from functools import cache, partial
from typing import Any, Self, TypeVar, get_args, get_type_hints

import msgspec
from msgspec.structs import replace

from wakeline.core.cpu_queue import CpuQueue
from wakeline.core.events import RawEvent, RedactedEvent, WorkspaceChanged
from wakeline.core.payload import ExternalName, Payload, RedactedPayload, TruncatedText
from wakeline.core.policy import Policy, Redaction
from wakeline.core.records import Failure
from wakeline.redaction.context_rules import CONTEXT_RULES
from wakeline.redaction.learning import LearnedSecrets, LearnedValueScanner, LearningScanner
from wakeline.redaction.opaque_token_rules import OPAQUE_TOKEN_RULES
from wakeline.redaction.private_key_rules import PRIVATE_KEY_RULES
from wakeline.redaction.scanner import Finding, Scanner, apply_masks, encode_storable, mask_patch
from wakeline.redaction.structured import DataMasker, find_named_secrets
from wakeline.redaction.token_rules import TOKEN_RULES, WAKELINE_KEY_RULE, build_secret_rules
from wakeline.redaction.truncation import get_byte_size, join_head_and_tail, truncate_text

T = TypeVar("T")

MAX_LABEL_CHARS = 500
_MAX_ERROR_CHARS = 4000
# Masking the whole of an error that quotes megabytes would block every other request.
_ERROR_CHARS_PER_END = 65_536
_PAYLOAD_FREE_ERROR_CODES = {
    *("timeout", "max_iterations", "outcome_unknown", "empty_response", "output_too_large", "internal_error"),
    *("missing_credential", "credential_rejected", "model_not_found", "quota_exhausted", "missing_secret"),
    *("profile_forbidden", "workspace_forbidden"),
    *("unknown_profile", "unknown_workspace", "workspace_missing", "sandbox_unavailable", "mcp_unavailable"),
}

# The bytes dropped at each inner edge of a `TruncatedText`, where a secret may have lost the part that rules match.
_TRUNCATION_MARGIN = 4096
# With `has_short_ends`, the margin is at most this fraction of the longer end.
_SHORT_END_MARGIN_DIVISOR = 8

# Each secret among a workflow's inputs has to be compiled, and then slows all of that execution's masking.
_MAX_INPUT_SECRET_COUNT = 100
_MAX_INPUT_SECRET_BYTES = 16_384


class StreamMasker:
    """Masks text that arrives in chunks, with the same result as masking the whole text."""

    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        # The buffer starts with the last released byte, because a rule may test for the start of a word or line.
        self._buffer = bytearray(b"\n")
        self._next_scan_length = 0

    def mask_chunk(self, chunk: str) -> str:
        """Appends `chunk`, and returns the masked text that is now final. A possible secret prefix stays buffered."""
        self._buffer += encode_storable(chunk)
        if len(self._buffer) < self._next_scan_length:
            return ""
        return self._release_text(is_final=False)

    def flush(self) -> str:
        """Ends the stream, and returns the masked remainder."""
        return self._release_text(is_final=True)

    def _scan_buffer(self, data: bytes, *, is_final: bool) -> tuple[int, list[Finding]]:
        """Returns the offset up to which no further text can change the result, and the findings."""
        offset = len(data) if is_final else self._scanner.find_undecided_offset(data, 1)
        findings = sorted(self._scanner.find_secrets(data, 1), key=lambda finding: -finding.start) if offset > 1 else []
        for finding in findings:
            if finding.start < offset < finding.end:
                offset = finding.start
        return offset, findings

    def _release_text(self, *, is_final: bool) -> str:
        data, scanner = bytes(self._buffer), self._scanner
        offset, findings = self._scan_buffer(data, is_final=is_final)
        # A finding that ends after `offset` may contain only a prefix of its value.
        complete = [finding for finding in findings if finding.end <= offset]
        if complete and isinstance(scanner, LearnedValueScanner) and scanner.learn_findings(data, complete):
            offset, findings = self._scan_buffer(data, is_final=is_final)
        del self._buffer[: offset - 1]
        # A long buffer is scanned again only after it has grown by a quarter, which keeps the total cost linear.
        buffered_length = len(self._buffer)
        self._next_scan_length = buffered_length + buffered_length // 4 if buffered_length > 256 else 0
        return apply_masks(data, findings, 1, offset).decode()


class Redactor:
    """Masks the configured `secrets` and whatever the rules match. Stateless, unless created by `with_learning`."""

    def __init__(self, secrets: Iterable[str]) -> None:
        secrets = set(secrets)
        common_rules = [WAKELINE_KEY_RULE, *build_secret_rules(secrets)]
        format_rules = [*common_rules, *TOKEN_RULES, *PRIVATE_KEY_RULES]
        self._rule_scanner = self._balanced_scanner = Scanner(format_rules, CONTEXT_RULES, OPAQUE_TOKEN_RULES)
        self._diagnostic_scanner = Scanner(common_rules)
        self._learned: LearnedSecrets | None = None
        # URL encoding can make a secret three times as long.
        self._max_secret_length = max((3 * get_byte_size(secret) for secret in secrets), default=0)
        self._input_secrets: frozenset[str] = frozenset()

    def with_learning(self, learned: LearnedSecrets) -> Self:
        """Returns a redactor that adds the values it masks to `learned`, and masks those wherever they appear."""
        redactor = copy(self)
        redactor._learned, redactor._balanced_scanner = learned, LearningScanner(self._rule_scanner, learned)
        return redactor

    def with_inputs(self, inputs: Any) -> Self:
        """Returns a redactor that also masks the values under sensitive names in `inputs`, wherever they appear."""
        return self.with_input_secrets(find_named_secrets(inputs))

    def with_input_secrets(self, values: Iterable[str]) -> Self:
        """Returns a redactor that also masks `values`, up to the limits on their count and size."""
        secrets = set(self._input_secrets)
        remaining_bytes = _MAX_INPUT_SECRET_BYTES - sum(map(get_byte_size, secrets))
        for value in values:
            if len(secrets) == _MAX_INPUT_SECRET_COUNT:
                break
            if value not in secrets and get_byte_size(value) <= remaining_bytes:
                secrets.add(value)
                remaining_bytes -= get_byte_size(value)
        if not (rules := [*build_secret_rules(secrets - self._input_secrets)]):
            return self
        redactor = copy(self)
        redactor._rule_scanner = redactor._balanced_scanner = Scanner(rules, base=self._rule_scanner)
        redactor._max_secret_length = max(self._max_secret_length, *(3 * get_byte_size(value) for value in secrets))
        redactor._input_secrets = frozenset(secrets)
        return redactor.with_learning(self._learned) if self._learned else redactor

    def redact_event(self, raw_event: RawEvent, policy: Policy) -> RedactedEvent:
        """Returns `raw_event` with each `Payload` and `ExternalName` field masked and truncated under `policy`."""
        if self._learned and policy.redaction == "diagnostic":
            # Error texts, notifications and exports of such an execution are masked as under `balanced`.
            self.redact_event(raw_event, replace(policy, redaction="balanced"))
        return self._run_with_learning(self._redact_event, raw_event, policy)

    def capture_payload(self, value: Any, policy: Policy) -> Payload:
        """Returns `value`, which is JSON data or a `TruncatedText`, masked and truncated under `policy`.

        Anything that JSON or a database cannot store is replaced, and counts as masked.
        """
        return self._run_with_learning(self._capture_payload, value, policy)

    async def capture_large_payload(self, queue: CpuQueue, value: Any, data: bytes, policy: Policy) -> Payload:
        """Redacts `value`, whose JSON is `data`, in `queue`. The result is for an event that is emitted immediately."""
        end_length = self._get_end_length(policy)
        if len(data) > 2 * end_length and not isinstance(value, str):
            head, tail = data[:end_length].decode(errors="ignore"), data[-end_length:].decode(errors="ignore")
            value = TruncatedText(head, tail, len(data))
        learned = self._learned or LearnedSecrets()
        # The set is not thread-safe, so the thread learns into a copy.
        known_values = learned.values
        detached = self.with_learning(learned_copy := LearnedSecrets(known_values)) if self._learned else self
        payload = await queue.run(detached.capture_payload, value, policy)
        if policy.redaction == "diagnostic":
            await queue.run(detached.capture_payload, value, replace(policy, redaction="balanced"))
        elif learned.values is not known_values:
            # Concurrent work has learned more secrets since the copy was made.
            masker = DataMasker(LearnedValueScanner(Scanner(), learned), by_name=False)
            payload = replace(payload, value=masker.mask_value(payload.value), masked=payload.masked or masker.changed)
        if self._learned:
            learned.add_candidates(learned_copy.unsaved_values)
            learned.commit_candidates(self._rule_scanner)
        return Payload(RedactedPayload(payload))

    def mask_text(self, text: str, *, is_identifier: bool = False) -> str:
        """Masks `text` as under `balanced` in every mode. It is for text that every mode records beyond the trace."""
        return self._run_with_learning(partial(self._balanced_scanner.mask_text, is_identifier=is_identifier), text)

    def redact_failure(self, code: str, message: str, redaction: Redaction) -> Failure:
        """Masks and truncates `message`. Under `strict`, withholds it unless `code` is known to quote no payload."""
        if redaction == "strict" and code not in _PAYLOAD_FREE_ERROR_CODES:
            return Failure(code, "Its details may quote a payload, so strict redaction does not record them.")
        if len(message) <= 2 * (end_length := _ERROR_CHARS_PER_END + self._max_secret_length):
            return Failure(code, truncate_text(self.mask_text(message), _MAX_ERROR_CHARS))
        truncated = TruncatedText(message[:end_length], message[-end_length:], get_byte_size(message))
        capture = partial(self._capture_truncated_text, truncated, self._balanced_scanner, _MAX_ERROR_CHARS)
        return Failure(code, self._run_with_learning(capture).value)

    def create_stream_masker(self, redaction: Redaction = "balanced") -> StreamMasker:
        if redaction == "diagnostic":
            return StreamMasker(self._diagnostic_scanner)
        scanner = LearnedValueScanner(self._rule_scanner, self._learned) if self._learned else self._rule_scanner
        return StreamMasker(scanner)

    def _run_with_learning(self, operation: Callable[..., T], *arguments: Any) -> T:
        """Runs `operation` again if it found a new secret, which may also occur elsewhere in the same input."""
        result = operation(*arguments)
        if self._learned and self._learned.commit_candidates(self._rule_scanner):
            result = operation(*arguments)
            self._learned.discard_candidates()
        return result

    def _get_scanner(self, policy: Policy) -> Scanner:
        return self._diagnostic_scanner if policy.redaction == "diagnostic" else self._balanced_scanner

    def _get_end_length(self, policy: Policy) -> int:
        return policy.max_payload_bytes + 16 * max(_TRUNCATION_MARGIN, self._max_secret_length)

    def _redact_event(self, raw_event: RawEvent, policy: Policy) -> RedactedEvent:
        event = raw_event.event
        payload_fields, label_fields = _get_redacted_fields(event.__class__)
        capture = self._capture_patch if isinstance(event, WorkspaceChanged) else self._capture_payload
        changes: dict[str, Any] = {}
        for name in payload_fields:
            if (payload := getattr(event, name)) is not None:
                changes[name] = capture(payload.value, policy)
        for name in label_fields:
            if label := getattr(event, name):
                masked_label = self._get_scanner(policy).mask_text(label, is_identifier=True)
                changes[name] = truncate_text(masked_label, MAX_LABEL_CHARS)
        return RedactedEvent(replace(event, **changes) if changes else event, raw_event.at, raw_event.node)

    def _capture_payload(self, value: Any, policy: Policy) -> Payload:
        if isinstance(value, RedactedPayload):
            return value.payload
        if policy.redaction == "strict":
            return Payload(size=_get_original_size(value), withheld=True)
        scanner, max_bytes = self._get_scanner(policy), policy.max_payload_bytes
        end_length = self._get_end_length(policy)
        if (text := _get_oversized_text(value, 2 * end_length)) is not None:
            # The middle is truncated anyway, and masking megabytes of it would block every other request.
            value = TruncatedText(text[:end_length], text[-end_length:], get_byte_size(text))
        if isinstance(value, TruncatedText):
            return self._capture_truncated_text(value, scanner, max_bytes)
        masker = DataMasker(scanner, by_name=policy.redaction == "balanced")
        masked_value = masker.mask_value(value)
        if self._learned and masker.candidates:
            self._learned.add_candidates(masker.candidates)
        data = masked_value.encode() if isinstance(masked_value, str) else msgspec.json.encode(masked_value)
        size = _get_original_size(value) if masker.changed else len(data)
        if len(data) <= max_bytes:
            return Payload(masked_value, size, masker.changed)
        return Payload(join_head_and_tail(data, data, len(data), max_bytes), size, masker.changed, cut=True)

    def _capture_patch(self, patch: str | TruncatedText, policy: Policy) -> Payload:
        mask = partial(mask_patch, self._get_scanner(policy))
        if isinstance(patch, str):
            masked: str | TruncatedText = mask(patch)
        else:
            masked = TruncatedText(mask(patch.head), mask(patch.tail), patch.size)
        captured = self._capture_payload(masked, policy)
        if masked == patch:
            return captured
        return replace(captured, size=_get_original_size(patch), masked=not captured.withheld)

    def _capture_truncated_text(self, text: TruncatedText, scanner: Scanner, max_bytes: int) -> Payload:
        head, tail = encode_storable(text.head), encode_storable(text.tail)
        margin = _TRUNCATION_MARGIN
        if text.has_short_ends:
            margin = min(margin, max(len(head), len(tail)) // _SHORT_END_MARGIN_DIVISOR)
        learned_length = self._learned.max_form_length if self._learned else 0
        margin = max(margin, self._max_secret_length, learned_length)
        head_end = max(len(head) - margin, 0)
        masked_head = apply_masks(head, scanner.find_secrets(head), 0, head_end)
        masked_tail = apply_masks(tail, scanner.find_secrets(tail), margin, len(tail))
        is_masked = masked_head != head[:head_end] or masked_tail != tail[margin:]
        value = join_head_and_tail(masked_head, masked_tail, text.size, max_bytes)
        return Payload(value, text.size, is_masked, cut=True)


@cache
def _get_redacted_fields(event_class: type) -> tuple[list[str], list[str]]:
    """Returns the names of the `Payload` fields of `event_class`, and those of its `ExternalName` fields."""
    hints = get_type_hints(event_class, include_extras=True)
    payload_fields, label_fields = (
        [name for name, hint in hints.items() if kind in (hint, *get_args(hint))] for kind in (Payload, ExternalName)
    )
    return payload_fields, label_fields


def _get_oversized_text(value: Any, max_chars: int) -> str | None:
    if isinstance(value, dict | list):
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            data = msgspec.json.encode(value)
            value = data.decode() if len(data) > max_chars else None
    return value if isinstance(value, str) and len(value) > max_chars else None


def _get_original_size(value: Any) -> int:
    """Returns the size in bytes of text, or of other data as compact JSON."""
    if isinstance(value, TruncatedText):
        return value.size
    if isinstance(value, str):
        return get_byte_size(value)
    try:
        return len(msgspec.json.encode(value))
    except (ValueError, TypeError, RecursionError):
        return len(msgspec.json.encode(DataMasker(Scanner(), by_name=False).mask_value(value)))
