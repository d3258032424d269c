"""Rules for tokens of services that have no rule in `token_rules`, recognized by randomness or a nearby keyword."""

import re
from collections.abc import Iterator

from wakeline.redaction.heuristics import UUID, is_hexadecimal, is_opaque, is_opaque_secret_name, is_random_token
from wakeline.redaction.private_key_rules import PUBLIC_BLOCK
from wakeline.redaction.scanner import MIN_RANDOM_TOKEN_LENGTH, ByteRange, DetectionReason, Rule

# A longer word is encoded data.
_MAX_TOKEN_LENGTH = 400
_MIN_PREFIXED_LENGTH = 16
_MAX_ABBREVIATION_LENGTH = 5

# Random letters often change case twice within four characters, and names in camel case rarely do.
_CASE_CHANGES = r"[a-z0-9][A-Z][a-z]?[A-Z0-9]|[A-Z]\d+[a-z]"
_MARKER = (
    rf"(?:{_CASE_CHANGES}|\d[A-Za-z])[\w-]*(?:{_CASE_CHANGES})|(?:{_CASE_CHANGES})[\w-]*\d[A-Za-z]"
    rf"|[_-](?:[A-Za-z0-9]{{20}}|{UUID})"
)
_WORD = rf"[\w.+-]*(?:{_MARKER})[\w.+-]*=*"
# These precede an id, a digest, a public key or a segment of a path, and the match is skipped.
_PUBLIC_PREFIX = (
    r"(?:(?i:sha-?\d+|md5|hash|digest|checksum|etag|fingerprint|pub(?:lic)?[_ -]?key|cursor|peer|nonce|page_?token"
    r"""|next_?token|address)|\bh1|(?:\b|_)(?i:ids?)|I[dD]s?)[\\"']* *[:=>][ \\"'\[]*|/|base64,|ssh-\w+ |nistp\d+ """
)
_ESCAPE = r"\\[nrt]|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|%[0-9A-F]{2}|\[[0-9;]*[mK]"

_PUBLIC_START = re.compile(f"-----BEGIN|{_PUBLIC_PREFIX}".encode())
# An escape sequence, and what a diff or `grep -n` joins to the start of a line.
_LINE_PREFIX = re.compile(rf"^(?:{_ESCAPE})?(?:[\w.-]{{1,64}}\.[a-z]+-\d+-|[+.-]*)".encode())
_SEPARATOR = re.compile(r"[_.+=-]+")
_FILE_NAME = re.compile(r"\.(?:[a-z]{1,4}|[a-z]+\d|scope|slice)$")
_PREFIX = re.compile(r"(?:(?:[a-z]{1,12}\d{0,3}|[A-Z]{1,8}\d?|v\d)[_.-]){1,4}")
_SECRET_PREFIX = re.compile(r"(?i)(?:^|[_.-])(?:key|api|sk|secret|token|pat|auth|oauth|live)[_.-]")
# The ids of Wakeline, of model providers and of common resources have the same form as tokens.
_ID_PREFIX = re.compile(
    r"(?i)(?:ses|cnv|thr|trc|run|cmd|apr|grt|rnr|aud|wfv|ntf|tkt|imp"
    r"|call|toolu|srvtoolu|mcptoolu|tooluse|tool|msg|msgbatch|req|resp|chatcmpl|cmpl|gen|thread|asst|file|batch|conv"
    r"|fc|fs|rs|ws|ci|ig|cu|ctc|ctco|fco|mcp|mcpl|mcpr|cmp|cntr|vs|pyd|exec|item|turn|step|trace|span|session|sess"
    r"|id|uid|uuid|guid|sha\d*|md5|hash|git|rev|tmp|temp|test|build|cache|chunk|blob|job|task|user|order|doc|node|pod"
    r"|pvc|evt|event|cus|pi|ch|in|sub|txn|price|prod|acct|proj|pk|cs|data|image|img|index|main|v\d)[_.-]"
)
_ANTHROPIC_ID = re.compile(r"[a-z]+_01[A-Za-z0-9]{22}")


def _find_token(word: bytes) -> Iterator[ByteRange]:
    if len(word) < MIN_RANDOM_TOKEN_LENGTH or _PUBLIC_START.match(word):
        return
    token = _LINE_PREFIX.sub(b"", word, count=1)
    start, token = len(word) - len(token), token.rstrip(b".")
    if MIN_RANDOM_TOKEN_LENGTH <= len(token) <= _MAX_TOKEN_LENGTH and _is_token(token.decode()):
        yield start, start + len(token)


def _is_token(word: str) -> bool:
    prefix = match[0] if (match := _PREFIX.match(word)) else ""
    has_secret_prefix = _SECRET_PREFIX.search(prefix) is not None
    is_id = _ANTHROPIC_ID.fullmatch(word) or (_ID_PREFIX.match(prefix) and not has_secret_prefix)
    if is_id or word.endswith("/") or _FILE_NAME.search(word):
        return False
    body = word[len(prefix) :]
    parts = _SEPARATOR.split(body)
    characters = "".join(parts)
    if has_secret_prefix and len(characters) >= _MIN_PREFIXED_LENGTH and is_opaque(body):
        return True
    if characters not in (characters.lower(), characters.upper()):
        if max(map(len, parts)) < 10 or is_hexadecimal(characters):
            return False
        min_length = _MIN_PREFIXED_LENGTH if prefix else MIN_RANDOM_TOKEN_LENGTH
        # A token that begins with an id, as `ID.SECRET` does, is judged by its last part too.
        return any(len(text) >= min_length and is_random_token(text) for text in (characters, parts[-1]))
    # Letters of one case are also a digest or an id, which usually follows a whole word or a hyphen.
    names = _SEPARATOR.split(prefix)[:-1]
    max_name_length = _MAX_ABBREVIATION_LENGTH if prefix.endswith("_") else 3
    is_abbreviation = bool(names) and (1 < len(names[-1]) <= max_name_length or names[-1].isupper())
    return is_abbreviation and max(map(len, parts)) >= 26 and is_opaque(body)


def _measure_named_token(name: bytes, value: bytes) -> int:
    token = value.rstrip(b".:")
    return len(token) if is_opaque_secret_name(name.decode()) and is_opaque(token.decode()) else 0


def _find_assigned_token(value: bytes) -> Iterator[ByteRange]:
    """Yields the span of a random single-case `value` under any name, unless it is hexadecimal and so a digest."""
    if not is_hexadecimal(value.decode()) and len(re.findall(rb"\d[A-Za-z]", value)) >= 3:
        yield 0, len(value)


_KEYWORD = r"(?i:key|token|secret|api|auth|pat|license|bearer|crumb|login|password|credential)s?"
_KEY_KIND = r"(?i:api|access|private|secret|env|sdk|license|app|server|client)"
_PUNCTUATION = r"""(?:[ \t"'`:=>?,(\[]|\\+["'nt]|\r?\n)+"""
_OPAQUE_VALUE = r"[\w+/][\w+/.~:-]{15,}=*"

OPAQUE_TOKEN_RULES = (
    # It matches most ids too, so it has no group: RE2 then needs only its DFA, which is several times faster.
    Rule(
        rf"{PUBLIC_BLOCK}|(?:{_PUBLIC_PREFIX})(?:[\w.+/-]*/)?{_WORD}|(?:{_ESCAPE})?{_WORD}/?",
        find_spans=_find_token,
        hint=_MARKER,
        basis=DetectionReason.RANDOMNESS,
    ),
    # Any operator or punctuation may separate a keyword from a random value.
    Rule(
        rf"(?:\\n)?((?:{_KEY_KIND} )?[\w.-]*{_KEYWORD}){_PUNCTUATION}({_OPAQUE_VALUE})",
        _measure_named_token,
        hint=rf"{_KEYWORD}{_PUNCTUATION}{_OPAQUE_VALUE}",
        basis=DetectionReason.CONTEXT,
    ),
    Rule(
        rf"""(?:{_PUBLIC_PREFIX})[A-Za-z0-9]{{30}}|[:=] ?\\*["']([a-z0-9]{{30,}}|[A-Z0-9]{{30,}})\\*["']""",
        find_spans=_find_assigned_token,
        hint=r"""["'][A-Za-z0-9]{30}""",
        basis=DetectionReason.RANDOMNESS,
    ),
)
