"""Rules for private keys, and for key material whose label is missing."""

import re
from collections.abc import Iterator

from wakeline.redaction.heuristics import is_random
from wakeline.redaction.scanner import ByteRange, Rule

_KEY_LABEL = r"[A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----"
_BREAK = r"(?:\s|\\+[nr])+"
_BASE64 = "[A-Za-z0-9+/]"

# A line of a PEM, OpenSSH or MIME body, an AWS secret key, or 32 or 64 bytes. Grep or a diff may join a prefix to it.
_KEY_LENGTH_BASE64 = re.compile(
    rf"(?:.*-\d+-|[+-])??({_BASE64}{{62}}(?:[^_-]{{2}}|[^_-]{{8}}|[^_-]{{14}}|{_BASE64}{{24}}==)"
    rf"|{_BASE64}{{40}}(?:{_BASE64}{{3}}=)?)".encode()
)
_WORD = r"[\w+/-]{40,}={0,2}"
_ESCAPE = r"\\[nrt]|\[[0-9;]*[mK]"

# Certificates and digests look the same as keys. They are matched first, and skipped.
PUBLIC_BLOCK = (
    r"-----BEGIN [A-Z0-9 ]*(?:CERTIFICATE|PUBLIC KEY|SIGNATURE|REQUEST|PARAMETERS|CRL)(?: BLOCK)?-----"
    r"(?:[\w+/=\s\\]|\n-[\w+/])*-----END"
)
_PUBLIC_LABEL = (
    r"(?:(?i:sha-?\d+|hash|digest|checksum|etag|fingerprint|pub(?:lic)?[_ -]?key|cursor|peer)"
    r"""|\bh1|(?:\b|_)(?i:id)(?:-2)?|Id)[\\"']* *[:=>][ \\"']*"""
)
_LINE_PREFIX = r'(?:[^\n\\]|\\+[t"])*?'
_LINE_END = r"""(?:[ "',;+$)}\]\r]|\\+[nr"]|\^M)*(?:\n|\\+n|\z)"""


def _find_key_material(word: bytes) -> Iterator[ByteRange]:
    if len(word) < 400 and (key := _KEY_LENGTH_BASE64.fullmatch(word)) and is_random(key[1].decode()):
        yield key.span(1)


def _measure_last_line(previous_line: bytes, line: bytes = b"") -> int:
    return len(line) if re.search(rb"[a-z\d+/][A-Z]|=", line) and is_random(previous_line.decode()) else 0


PRIVATE_KEY_RULES = (
    Rule(r"Private-Lines: \d+((?:(?:\r?\n|\\n)[A-Za-z0-9+/=]{20,})+)"),  # PuTTY
    Rule(r"-----BEGIN OpenVPN Static key V1-----(?:\s|\\n)+((?:\w|\s|\\)+)"),
    # The private numbers, as `openssl pkey -text` prints them.
    Rule(
        rf"(?:priv|privateExponent|prime\d|exponent\d|coefficient):{_BREAK}((?:[0-9a-f]{{2}}:(?:{_BREAK})?){{8,}}\w*)"
    ),
    # Up to the END line, or the end of the text. Code that only names the BEGIN line has no key material after it.
    Rule(
        rf"-----BEGIN {_KEY_LABEL}[^A-Za-z]*?(?:(?:\\+[nr]|[bn]r?\b)[^A-Za-z]*?)*"
        r"((?:[A-Za-z0-9+/]{16}|Proc-Type|Version:|Comment:|[A-Za-z0-9+/]+\z)(?:-{0,4}[^-])*)",
        hint=f"-----BEGIN {_KEY_LABEL}",
    ),
    # A key whose beginning was truncated, as by `tail`.
    Rule(
        rf"((?:[A-Za-z0-9+/=]{{40,}}{_BREAK})+(?:[A-Za-z0-9+/=]+{_BREAK}){{0,2}})"
        rf"-----END {_KEY_LABEL}",
        hint=rf"-----END {_KEY_LABEL}",
    ),
    # The fixed prefixes of RSA, EC, PKCS #8 and OpenSSH keys, and of PEM in base64.
    Rule(
        r"(?:MHcCAQEEI|MC4CAQAwBQYDK2V|MIGHAgEAMBMGByqGSM49"
        r"|MII[\w+/]{3}IBAAKC|MII[\w+/]{3}IBADANBgkq|b3BlbnNzaC1rZXktdjE|LS0tLS1CRUdJTiB(?:QUklW|SU0EgUFJJ|FQyBQUkl))"
        rf"[\w+/=]*(?:{_BREAK}[\w+/=]{{20,}})*"
    ),
    # Each line is recognized independently, so it does not matter which lines are shown or what precedes them.
    Rule(
        rf"{PUBLIC_BLOCK}|{_PUBLIC_LABEL}{_WORD}|(?:{_ESCAPE})?({_WORD})",
        find_spans=_find_key_material,
        hint=f"{_BASE64}{{40}}",
    ),
    # The last line is too short for that, and is recognized by the preceding line.
    Rule(
        rf"{PUBLIC_BLOCK}()|({_BASE64}{{64}}){_LINE_END}{_LINE_PREFIX}({_BASE64}{{2,76}}={{0,2}}){_LINE_END}",
        _measure_last_line,
        hint=f"{_BASE64}{{64}}{_LINE_END}",
    ),
)
