"""Learned secrets: values that were masked once because of their context, and are then masked wherever they appear.

A short or common value is not learned, since it would mask unrelated text.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

import re2

from wakeline.redaction.heuristics import is_placeholder, is_random, split_words
from wakeline.redaction.scanner import (
    MASK,
    DetectionReason,
    Finding,
    Scanner,
    create_re2_options,
    encode_storable,
    strip_ansi_codes,
)
from wakeline.redaction.token_rules import escape_bytes, get_encoded_forms
from wakeline.redaction.truncation import get_byte_size

MAX_VALUE_BYTES = 1024
_MIN_LENGTH = 6
_MIN_WORD_LENGTH = 8
_MIN_DISTINCT_CHARACTERS = 4
_MAX_WHOLE_WORD_LENGTH = 32

MAX_VALUE_COUNT = 512
MAX_TOTAL_BYTES = 65_536
# One payload, such as a table of passwords, can fill only this fraction of the set, so it cannot evict all others.
_PAYLOAD_DIVISOR = 4
# Values are evicted in blocks. All full blocks share one pattern, so most additions recompile only the remainder.
_BLOCK_SIZE = 64

_ESCAPE_BEFORE_WORD = re.compile(rb"(?:\\[nrt]|%[0-9A-F]{2})\Z")

_MAX_CACHED_LENGTH = 16_384
_CACHE_BYTES = 131_072
_CACHE_ENTRY_BYTES = 100

_AUTHORIZATION_SCHEME = re.compile(r"(?i)^(?:bearer|basic|token) +")
_LETTERS_ONLY = re.compile(r"[A-Za-z][A-Za-z_ .-]*")
_ACCOUNT_NAME = re.compile(rb"(?i)(?:(?:user|name|db|database|host|login)[\\\"']* ?[:=] ?[\\\"']*|://)([\w.-]+)")
_CODE_NAME = re.compile(r"[A-Za-z_][\w.]*[A-Za-z_]")
_NAME_IN_CODE = re.compile(rb"\b(?:class|def|function|import) (\w++)|\b(\w++)(?:[(\[]| = )")
_NOT_A_PASSWORD = re.compile(
    r"[A-Za-z][A-Za-z\d]{0,60}(?:Keys?|Cookies?|Credentials?|Auth|Types?|Response|Param)(?:[A-Z][a-z]+)*+"  # a type
    r"|(?i:(?:sha|md|aes|rsa|[hre]s|utf|base|oauth|u?int|float|python|ed|x)[-_]?\d+(?:\.\d+)?)"  # an algorithm
    r"|\d{4}-\d\d-\d\d\S*|[\d.]+\.[\d.:]+|https?://[\w.:-]+(?:/[a-z\d/._-]{0,24})?"  # a date, an address or a URL
    r"|[\w/.-]+\.(?:py|js|ts|json|ya?ml|toml|txt|pem|key|md)"  # a file name
    r"|[A-Za-z_.]+\(.*\)[;,]?"  # a call
)
_INFLECTED_WORD = re.compile(r"[a-z]{3,}(?:[st]ions?|ments?|[ai]ble|ity|[ae]nce|ally|ized?|[ai]ted|ired|ating)")
# Default passwords of development setups, and words that follow a sensitive name in code, messages and documentation.
_COMMON_WORDS = frozenset(
    """
    a access account admin administrator an and anonymous api app argument arguments array assistant attribute auth
    authenticate basic be bearer boolean by bytes callback certificate change changeit changeme characters class client
    clickhouse command complete config confirm content context cookie cookies credential credentials current data
    database db default description dev developer development dict directory docker dummy elastic elasticsearch empty
    encoded encrypted enter env environ error example expected external failed fake false field file filename for from
    function get grafana guest hash header headers here hidden id identifier if in incorrect input integer internal
    invalid is it key keycloak keys keyword kubernetes list local localhost login mariadb masked may message messages
    method minio minioadmin missing mongo mongodb must my mysql name namespace new no none not null number object of old
    on operator optional options or output override parameter parameters pass passphrase passwd password passwords path
    placeholder plaintext postgres postgresql private process prod property provided provider public rabbitmq redacted
    redis refresh request required requires resource response result root sample secret secrets self server service
    session set settings should signature something source staging standard string system template test testing text
    that the this to token tokens true type undefined unknown use used user username value values variable when will
    with wordpress your
    """.split()  # noqa: SIM905
)


def _extract_candidates(data: bytes, findings: Iterable[Finding]) -> list[str]:
    """Returns the values that were masked for their context, except account names and code names in `data`."""
    values = [
        data[finding.mask_start : finding.mask_end].decode(errors="ignore")
        for finding in findings
        if finding.basis is DetectionReason.CONTEXT
        and _MIN_LENGTH <= finding.mask_end - finding.mask_start <= MAX_VALUE_BYTES
    ]
    if any(map(_LETTERS_ONLY.fullmatch, values)):
        account_names = {name.decode() for name in _ACCOUNT_NAME.findall(data)}
        values = [value for value in values if not (value in account_names and _LETTERS_ONLY.fullmatch(value))]
    if any(map(_CODE_NAME.fullmatch, values)):
        code_names = {(declared or used).decode() for declared, used in _NAME_IN_CODE.findall(data)}
        values = [value for value in values if value.rpartition(".")[2] not in code_names]
    return values


def _get_learnable_values(candidate: str) -> Iterator[str]:
    """Yields `candidate` and its URL-decoded and JSON-decoded forms, each unless it is short or common."""
    if len(candidate) > MAX_VALUE_BYTES or MASK in candidate:
        return
    value = _AUTHORIZATION_SCHEME.sub("", strip_ansi_codes(encode_storable(candidate).decode()).strip())
    forms = [value, unquote(value)]
    if "\\" in value:
        with suppress(ValueError):
            forms.append(json.loads(f'"{value}"'))
    yield from (encode_storable(form).decode() for form in dict.fromkeys(forms) if not _is_common(form))


def _requires_word_boundary(value: str) -> bool:
    """Whether `value` could occur by chance inside a longer word or number."""
    is_ambiguous = len(value) < _MIN_WORD_LENGTH or value.isalpha() or value.isdigit()
    return is_ambiguous and value.isascii() and len(value) < _MAX_WHOLE_WORD_LENGTH


def _is_common(value: str) -> bool:
    if len(value) < _MIN_LENGTH or len(set(value)) < _MIN_DISTINCT_CHARACTERS:
        return True
    if is_placeholder(value) or _NOT_A_PASSWORD.fullmatch(value):
        return True
    if not _LETTERS_ONLY.fullmatch(value):
        return False
    if len(value) < _MIN_WORD_LENGTH:
        return True
    words = split_words(value)
    return not is_random(value) and all(word in _COMMON_WORDS or _INFLECTED_WORD.fullmatch(word) for word in words)


def merge_learned_values(existing: Iterable[str], added: Iterable[str]) -> list[str]:
    """Returns the distinct values, oldest first. The oldest blocks are evicted to satisfy the limits."""
    values = list(dict.fromkeys([*existing, *added]))
    while len(values) > MAX_VALUE_COUNT or sum(map(get_byte_size, values)) > MAX_TOTAL_BYTES:
        del values[:_BLOCK_SIZE]
    return values


class _Block(NamedTuple):
    pattern: Any
    sorted_forms: list[bytes]
    whole_words: frozenset[bytes]
    max_form_length: int


@lru_cache(maxsize=64)
def _compile_block(values: tuple[str, ...]) -> _Block:
    forms = sorted({form for value in values for form in get_encoded_forms(value.encode())})
    options = create_re2_options()
    options.longest_match = True
    whole_words = frozenset(value.encode() for value in values if _requires_word_boundary(value))
    pattern = re2.compile("|".join(map(escape_bytes, forms)).encode(), options)
    return _Block(pattern, forms, whole_words, max(map(len, forms)))


class LearnedSecrets:
    """The bounded set of one session, workflow lineage, imported conversation or OTLP trace.

    `add_candidates` collects values during a scan, and `commit_candidates` adds them afterwards, so a payload compiles
    at most once. The caller stores `unsaved_values` in one transaction with the events that contained them.
    `values` is replaced, never mutated, so its identity tells whether the set has changed.
    """

    def __init__(self, values: Iterable[str] = ()) -> None:
        self.values = list(values)
        self._candidates: dict[str, None] = {}
        self.unsaved_values: list[str] = []
        self._blocks: list[_Block] | None = None

    @property
    def max_form_length(self) -> int:
        return max((block.max_form_length for block in self._get_blocks()), default=0)

    def add_candidates(self, values: Iterable[str]) -> None:
        self._candidates.update(dict.fromkeys(values))

    def commit_candidates(self, scanner: Scanner) -> bool:
        """Adds the candidates, except common values and tokens that `scanner` knows. Returns whether any was new."""
        if not self._candidates:
            return False
        candidates, self._candidates = self._candidates, {}
        known_values, remaining_bytes = set(self.values), MAX_TOTAL_BYTES // _PAYLOAD_DIVISOR
        added: list[str] = []
        for value in (value for candidate in candidates for value in _get_learnable_values(candidate)):
            if value not in known_values and not scanner.is_known_token(value):
                remaining_bytes -= get_byte_size(value)
                if remaining_bytes < 0 or len(added) == MAX_VALUE_COUNT // _PAYLOAD_DIVISOR:
                    break
                known_values.add(value)
                added.append(value)
        if added:
            self.values, self._blocks = merge_learned_values(self.values, added), None
            self.unsaved_values = merge_learned_values(self.unsaved_values, added)
        return bool(added)

    def discard_candidates(self) -> None:
        self._candidates.clear()

    def find_secrets(self, data: bytes, start: int = 0) -> list[Finding]:
        findings = []
        for block in self._get_blocks():
            offset = start
            while match := block.pattern.search(data, offset):
                begin, end = match.span()
                if data[begin:end] in block.whole_words and _is_inside_word(data, begin, end):
                    # The empty finding keeps a stream from splitting the word, which would change the decision.
                    findings.append(Finding(begin, min(end + 1, len(data)), begin, begin))
                    offset = begin + 1
                else:
                    findings.append(Finding(begin, end, begin, end))
                    offset = end
        return findings

    def find_partial_match(self, data: bytes, start: int) -> int:
        """Returns the first offset from which the rest of `data` is a prefix of a value, or else `len(data)`."""
        first_offset = len(data)
        for block in self._get_blocks():
            forms = block.sorted_forms
            for offset in range(max(start, len(data) - block.max_form_length), first_offset):
                index = bisect_left(forms, suffix := data[offset:])
                if index < len(forms) and forms[index].startswith(suffix):
                    first_offset = offset
                    break
        return first_offset

    def _get_blocks(self) -> list[_Block]:
        if self._blocks is None:
            split = len(self.values) - len(self.values) % _BLOCK_SIZE
            self._blocks = [_compile_block(tuple(part)) for part in (self.values[:split], self.values[split:]) if part]
        return self._blocks


def _is_inside_word(data: bytes, begin: int, end: int) -> bool:
    prefix = data[max(begin - 3, 0) : begin]
    return data[end : end + 1].isalnum() or (prefix[-1:].isalnum() and not _ESCAPE_BEFORE_WORD.search(prefix))


class LearnedValueScanner(Scanner):
    """Finds what `base` finds, and the values in `learned`.

    Its cache belongs to one scope, and also accepts long texts, since the spans of a trace repeat its messages.
    """

    def __init__(self, base: Scanner, learned: LearnedSecrets) -> None:
        super().__init__(base=base)
        self._rule_scanner = base
        self._learned = learned
        self._cache_bytes = 0
        self._cached_values = learned.values

    def learn_findings(self, data: bytes, findings: Iterable[Finding]) -> bool:
        """Adds the values of `findings` to the set immediately. Returns whether any was new."""
        self._learned.add_candidates(_extract_candidates(data, findings))
        return self._learned.commit_candidates(self._rule_scanner)

    def get_clean_texts(self) -> Container[str]:
        return self._get_cache() if self._learned.values else self._rule_scanner.get_clean_texts()

    def _is_cached(self, text: str) -> bool:
        if len(text) <= _MAX_CACHED_LENGTH and text in self._get_cache():
            return True
        if not self._rule_scanner._is_cached(text):
            return False
        if self._learned.values:
            if self._learned.find_secrets(encode_storable(text)):
                return False
            self._cache_text(text)
        return True

    def _cache_text(self, text: str) -> None:
        self._rule_scanner._cache_text(text)
        if len(text) <= _MAX_CACHED_LENGTH:
            self._get_cache().add(text)
            self._cache_bytes += len(text) + _CACHE_ENTRY_BYTES

    def _get_cache(self) -> set[str]:
        """Clears the cache first if it is full, or if a value has been learned since it was filled."""
        if self._cached_values is not self._learned.values or self._cache_bytes > _CACHE_BYTES:
            self._clean_texts.clear()
            self._cached_values, self._cache_bytes = self._learned.values, 0
        return self._clean_texts

    def _run_rules(self, data: bytes, start: int, *, is_identifier: bool) -> list[Finding]:
        findings = self._rule_scanner._run_rules(data, start, is_identifier=is_identifier)
        return findings + self._learned.find_secrets(data, start) if self._learned.values else findings

    def _find_partial_match(self, data: bytes, start: int) -> int:
        return self._learned.find_partial_match(data, start)


class LearningScanner(LearnedValueScanner):
    """Also adds what it finds to the set's candidates. The caller commits them once the whole payload is scanned."""

    def find_secrets(self, data: bytes, start: int = 0, *, is_identifier: bool = False) -> list[Finding]:
        if findings := super().find_secrets(data, start, is_identifier=is_identifier):
            self._learned.add_candidates(_extract_candidates(data, findings))
        return findings
