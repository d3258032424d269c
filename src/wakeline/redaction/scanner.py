"""Finds secrets in UTF-8 text with RE2 rules, in linear time, and masks them."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

import re2

MASK = "[REDACTED]"
MIN_RANDOM_TOKEN_LENGTH = 24

# A value may contain the next name, so its end is scanned again. To keep that linear, only this many bytes are, and a
# longer value is masked without calling `Rule.measure`.
_MAX_RESCAN_BYTES = 256
_MAX_FORWARD_SCAN_BYTES = 4096
_MAX_CACHED_LENGTH = 40
_MAX_CACHED_COUNT = 4096

_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_SYNTAX_OR_ATOM = re.compile(r"(\(\?[a-z-]*[:)]|[()|*+?]|\{[\d,]+\})|(\[(?:\\.|[^\]\\])+\]|\\x..|\\.|.)", re.DOTALL)

_ANSI_CODE = re.compile(rb"(?:\x1b|\\u001b)\[[0-9;]{0,40}[mK]")
_PARTIAL_ANSI_CODE = re.compile(rb"(?:(?:\x1b|\\u001b)(?:\[[0-9;]{0,40})?|\\(?:u(?:00?|001)?)?)\Z")
_MAX_ANSI_CODE_LENGTH = 48

ByteRange = tuple[int, int]
_get_mask_start = attrgetter("mask_start")


class DetectionReason(Enum):
    """The reason why a rule classifies a value as a secret."""

    FORMAT = auto()  # A known token format or a configured value, which is found wherever it appears.
    CONTEXT = auto()  # The surrounding text. The value is learned, so that it is also found without that text.
    RANDOMNESS = auto()  # The value only looks random, as ids do too.


@dataclass(frozen=True)
class Rule:
    """Describes one kind of secret.

    `pattern` is RE2 over bytes. The secret is its last group that matched, or the whole match if it has no groups.
    `hint` is a cheap pattern that every match contains.

    `measure` receives the groups that matched, and returns how many bytes of the last one to mask. It sees nothing
    outside the match, so a stream can tell when a match is final. `is_delimited` means that a value ends where the next
    one of its kind begins, so the whole value can be scanned again.

    `find_spans` replaces `measure` where the last group may contain several secrets, and yields their spans in that
    group. Its match is never scanned again, and a match in which no group took part is skipped.
    """

    pattern: str
    measure: Callable[..., int] | None = None
    hint: str | None = None
    is_delimited: bool = False
    find_spans: Callable[..., Iterable[ByteRange]] | None = None
    basis: DetectionReason = DetectionReason.FORMAT


class Finding(NamedTuple):
    """A rule matched `start:end`, and masks `mask_start:mask_end`, which may be empty."""

    start: int
    end: int
    mask_start: int
    mask_end: int
    basis: DetectionReason = DetectionReason.FORMAT


def _may_have_ansi_codes(data: bytes) -> bool:
    return 0x1B in data or (0x5C in data and b"\\u001b" in data)


def strip_ansi_codes(text: str) -> str:
    return _ANSI_CODE.sub(b"", text.encode()).decode() if "\x1b" in text else text


def _strip_partial_ansi_code(data: bytes, start: int) -> bytes:
    partial_code = _PARTIAL_ANSI_CODE.search(data, max(start, len(data) - _MAX_ANSI_CODE_LENGTH))
    return data[: partial_code.start()] if partial_code else data


class AnsiStrippedText:
    """`data` without its ANSI color codes from offset `start` on, with a mapping from offsets in `text` to `data`."""

    def __init__(self, data: bytes, start: int) -> None:
        self.text = data[:start] + _ANSI_CODE.sub(b"", data[start:])
        self._code_offsets: list[int] = []
        self._removed_lengths = [0]
        for code in _ANSI_CODE.finditer(data, start):
            self._code_offsets.append(code.start() - self._removed_lengths[-1])
            self._removed_lengths.append(self._removed_lengths[-1] + len(code[0]))

    def get_offset_before_codes(self, offset: int) -> int:
        return offset + self._removed_lengths[bisect_left(self._code_offsets, offset)]

    def get_offset_after_codes(self, offset: int) -> int:
        return offset + self._removed_lengths[bisect_right(self._code_offsets, offset)]


def encode_storable(text: str) -> bytes:
    """Returns `text` as UTF-8 that both databases accept: NUL and lone surrogates become U+FFFD."""
    try:
        return text.replace("\0", "\ufffd").encode()
    except UnicodeEncodeError:
        return _UNSTORABLE.sub("\ufffd", text).encode()


def apply_masks(data: bytes, findings: Iterable[Finding], start: int, end: int) -> bytes:
    """Returns `data[start:end]` with one `MASK` in place of each run of overlapping findings."""
    pieces: list[bytes] = []
    for _, _, mask_start, mask_end, _ in sorted(findings, key=_get_mask_start):
        if mask_start < mask_end and mask_start < end and mask_end > start:
            if mask_start >= start or not pieces:
                pieces += [data[start:mask_start], MASK.encode()]
            start = mask_end
    return b"".join([*pieces, data[start:end]])


class Scanner:
    """Runs `families` of rules, and the rules of `base`, whose automata it shares because they are slow to build.

    Clean text takes one pass for each family. One automaton for all families would need many times the states.
    """

    def __init__(self, *families: Sequence[Rule], base: "Scanner | None" = None) -> None:
        self._base = base
        self._families = [
            (_compile_hints(rules), [(rule, _compile_pattern(rule.pattern)) for rule in rules]) for rules in families
        ]
        self._clean_texts: set[str] = set()

    def get_clean_texts(self) -> Container[str]:
        """Returns the cache of texts that `mask_text` leaves unchanged. Names of tools, models and fields recur."""
        return self._clean_texts

    def mask_text(self, text: str, *, is_identifier: bool = False) -> str:
        """Returns `text` with its secrets masked. With `is_identifier`, `Basis.RANDOMNESS` rules are skipped."""
        if self._is_cached(text):
            return text
        # No shorter text is masked for its randomness, so both cases can share the cache.
        is_identifier = is_identifier and len(text) >= MIN_RANDOM_TOKEN_LENGTH
        data = encode_storable(text)
        findings = self.find_secrets(data, is_identifier=is_identifier)
        findings = findings and [finding for finding in findings if finding.mask_start < finding.mask_end]
        masked = (apply_masks(data, findings, 0, len(data)) if findings else data).decode()
        if masked == text and not is_identifier:
            self._cache_text(text)
        return masked

    def is_known_token(self, value: str) -> bool:
        """Whether all of `value` is masked for its format, without any context."""
        data = encode_storable(value)
        return any(finding[2:] == (0, len(data), DetectionReason.FORMAT) for finding in self.find_secrets(data))

    def _is_cached(self, text: str) -> bool:
        return len(text) <= _MAX_CACHED_LENGTH and text in self._clean_texts

    def _cache_text(self, text: str) -> None:
        if len(text) <= _MAX_CACHED_LENGTH:
            if len(self._clean_texts) >= _MAX_CACHED_COUNT:
                self._clean_texts.clear()
            self._clean_texts.add(text)

    def find_secrets(self, data: bytes, start: int = 0, *, is_identifier: bool = False) -> list[Finding]:
        """Returns the findings in `data` from offset `start` on.

        `data` is scanned both with and without its color codes. A code may split a name or a token, as in the output of
        grep, or be the only separator from the preceding word.
        """
        findings = self._run_rules(data, start, is_identifier=is_identifier)
        if _may_have_ansi_codes(data):
            stripped = AnsiStrippedText(data, start)
            before, after = stripped.get_offset_before_codes, stripped.get_offset_after_codes
            stripped_findings = self._run_rules(stripped.text, start, is_identifier=is_identifier)
            for begin, end, mask_start, mask_end, basis in stripped_findings:
                findings.append(Finding(before(begin), before(end), after(mask_start), before(mask_end), basis))
        return findings

    def _run_rules(self, data: bytes, start: int, *, is_identifier: bool) -> list[Finding]:
        findings = self._base._run_rules(data, start, is_identifier=is_identifier) if self._base else []
        for hints, rules in self._families:
            for index in hints.Match(data) or ():
                rule, pattern = rules[index]
                if not (is_identifier and rule.basis is DetectionReason.RANDOMNESS):
                    findings += _apply_rule(rule, pattern, data, start)
        return findings

    def find_undecided_offset(self, data: bytes, start: int) -> int:
        """Returns the first offset from `start` at which a match, or a possible one, might change with more text."""
        data = _strip_partial_ansi_code(data, start)
        offset = self._find_undecided_offset(data, start)
        if _may_have_ansi_codes(data):
            stripped = AnsiStrippedText(data, start)
            offset = min(offset, stripped.get_offset_before_codes(self._find_undecided_offset(stripped.text, start)))
        return offset

    def _find_undecided_offset(self, data: bytes, start: int) -> int:
        offset = self._find_partial_match(data, start)
        return min(offset, self._base._find_undecided_offset(data, start)) if self._base else offset

    def _find_partial_match(self, data: bytes, start: int) -> int:
        # A search runs backwards from the end, where every atom of every rule is active, so its automaton is slow to
        # build and keeps growing. Trying each offset is cheaper, but only a search is linear in the worst case.
        pattern = self._partial_match_pattern
        if len(data) - start <= _MAX_FORWARD_SCAN_BYTES:
            return next(offset for offset in range(start, len(data) + 1) if pattern.fullmatch(data, offset))
        return start if pattern.fullmatch(data, start) else int(pattern.search(data, start).start())

    @cached_property
    def _partial_match_pattern(self) -> Any:
        """Matches a prefix of any rule's match. RE2 has no partial matching, so each atom also accepts the end."""
        alternation = "|".join(f"(?:{rule.pattern})" for _, rules in self._families for rule, _ in rules)
        prefixes = _SYNTAX_OR_ATOM.sub(lambda token: token[1] or rf"(?:{token[2]}|\z)", alternation)
        return _compile_pattern(rf"(?:{prefixes})\z", capture=False)


def mask_patch(scanner: Scanner, patch: str) -> str:
    """Returns the unified diff `patch` with its secrets masked line by line.

    The old and the new text are scanned as they are in their files, because a leading + or - would break up a secret
    that spans lines or that is recognized by the preceding line.
    """
    lines = encode_storable(patch).split(b"\n")
    line_findings: dict[int, list[Finding]] = {}
    for excluded_prefix in (b"+", b"-"):
        line_numbers = [number for number, line in enumerate(lines) if not line.startswith(excluded_prefix)]
        texts = [lines[number][1:] for number in line_numbers]
        starts = list(accumulate((len(text) + 1 for text in texts), initial=0))
        for _, _, mask_start, mask_end, _ in scanner.find_secrets(b"\n".join(texts)):
            for index in range(bisect_right(starts, mask_start) - 1, bisect_right(starts, mask_end - 1)):
                span = 1 + max(mask_start - starts[index], 0), 1 + min(mask_end - starts[index], len(texts[index]))
                line_findings.setdefault(line_numbers[index], []).append(Finding(*span, *span))
    for number, findings in line_findings.items():
        lines[number] = apply_masks(lines[number], findings, 0, len(lines[number]))
    return b"\n".join(lines).decode(errors="replace")


def _apply_rule(rule: Rule, pattern: Any, data: bytes, start: int) -> Iterator[Finding]:
    group_numbers = range(1, pattern.groups + 1)
    if rule.find_spans:
        for match in pattern.finditer(data, start):
            begin, end = match.span()
            groups = _get_group_spans(match, group_numbers) if group_numbers else [(begin, end)]
            offset = groups[-1][0] if groups else begin
            for left, right in rule.find_spans(*[data[left:right] for left, right in groups]) if groups else ():
                yield Finding(begin, end, offset + left, offset + right, rule.basis)
            yield Finding(begin, end, offset, offset, rule.basis)
        return
    measure, rescan_length = rule.measure, len(data) if rule.is_delimited else _MAX_RESCAN_BYTES
    while match := pattern.search(data, start):
        begin, end = match.span()
        groups = _get_group_spans(match, group_numbers) if group_numbers else [(begin, end)]
        mask_start, mask_end = groups[-1] if groups else (begin, end)
        if measure and mask_end - mask_start <= rescan_length:
            mask_end = mask_start + measure(*[data[left:right] for left, right in groups])
        yield Finding(begin, end, mask_start, mask_end, rule.basis)
        start = max(begin + 1, mask_start, end - rescan_length) if measure else end


def _get_group_spans(match: Any, group_numbers: range) -> list[ByteRange]:
    return [span for span in map(match.span, group_numbers) if span[0] >= 0]


def _compile_hints(rules: Sequence[Rule]) -> Any:
    hints = re2.Set.SearchSet(create_re2_options())
    for rule in rules:
        hints.Add((rule.hint or rule.pattern).encode())
    hints.Compile()
    return hints


def _compile_pattern(pattern: str, *, capture: bool = True) -> Any:
    options = create_re2_options()
    options.never_capture = not capture
    return re2.compile(pattern.encode(), options)


def create_re2_options() -> Any:
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    # The automaton grows with each new text. With less memory, source code makes RE2 reset it repeatedly.
    options.max_mem = 64 << 20
    # RE2 would print the pattern, which may be a configured secret.
    options.log_errors = False
    return options
