"""Rules for secrets that are recognized by their context: a name, a header, a URL, a command or a table's column.

Each `_measure_*` function is a `Rule.measure`, and each `_find_*` function a `Rule.find_spans`.
"""

import base64
import json
import re
from collections.abc import Iterator
from dataclasses import replace

from wakeline.redaction.heuristics import (
    MIN_KEY_LENGTH,
    NAME_ENDING,
    SECRET_FLAG,
    Sensitivity,
    get_sensitivity,
    is_code,
    is_expression,
    is_message,
    is_non_word,
    is_opaque,
    is_placeholder,
    is_random,
    is_secret,
)
from wakeline.redaction.scanner import ByteRange, DetectionReason, Rule
from wakeline.redaction.token_rules import escape_bytes

_NAME = rf"([\w.-]*{NAME_ENDING})"
# The n of an escaped line break is not part of the name that follows it.
_FIRST_NAME = rf"(?:\\n)?{_NAME}"
# JSON inside a string has its quotes escaped, once for each level.
_QUOTE = r"""(?:\\*["']|&quot;)"""
_ASSIGN = rf"{_QUOTE}?[\]*`]*[ \t]*(?:(?:: ?[\w&]+ ?)?=|::?:?=|\|\|=|[?.+]=|=>|:|%3D|\xef\xbc\x9a)(?:\*\* )?"
_BLANKS = r"[ \t]*"
# A shell's escape for a single quote inside a single-quoted string: '\'' or '"'"'.
_APOSTROPHE = r"""'(?:\\+'|\\*"'\\*")'"""

# The closing quote is optional, so that a truncated value is masked too.
_QUOTED = (
    r'(?:[bru]?"""((?:"{0,2}[^"])+)|[bru]?"((?:[^"\\\n]|\\.)+)'
    r"|[bru]?'''((?:'{0,2}[^'])+)|`([^`\n]+)|&quot;([^&\n]+)"
    rf"|{_APOSTROPHE}([^'\n]+)|[bru$]?'((?:{_APOSTROPHE}| '\n +'|[^'\\\n]|\\.|'')+)"
    r"""|\\["']((?:[^"'\\\n]|\\[^"'\\\n]|\\\\\\?.|'\w)+)|\\{2,}"((?:[^"\\\n]|\\+[^"\\\n])+))"""
)
# Punctuation is part of a password if more text follows it, unless that is the next `name=`. The next word is captured
# too, to distinguish a value from the start of a sentence.
_UNQUOTED = (
    rf"""([&;,]?[^\s"'`\\=&;,](?:[^\s"'`\\&;,]|["'`]\w|{_APOSTROPHE}|\\+[^\s"'\\])*"""
    r"""(?:[&;,]+(?:[^\s"'`\\&;,=]|["'`]\w|\\+[^\s"'\\])+)*=*[,;]?(?: [a-z]+[:=]?)?)"""
)
_UNQUOTED_TRAILER = re.compile(
    rb"[&;,][\w.-]+=$|(?<!\[REDACTED)[)\]}]{1,4}[:,;]?$|[,;]$|\\+n[\w.-]*[=:].*|\\+n$|</\w+>.*"
)

_NEWLINE = r"(?:\r?\n|\\+n)"
_REST_OF_LINE = r"(?:[^\n\\]|\\+[^\nn\\])*"
# The line prefixes of `cat -n` and grep, and of a diff.
_LINE_NUMBER = r"(?: *\d+(?:\t|\\t)|(?:[\w./-]+[:-])?\d+[:-])"
_DIFF_PREFIX = r"(?:[+-]|[<>] )"
_LINE_PREFIX = rf"(?:{_LINE_NUMBER}|{_DIFF_PREFIX})"
_NEXT_LINE = rf"{_NEWLINE}{_LINE_PREFIX}?"
# A YAML block continues while lines are indented at least as far as its first.
_BLOCK = "|".join(
    rf"{prefix} {{{depth},}}(\S{_REST_OF_LINE}(?:(?:{_NEWLINE}{prefix})+ {{{depth}}}{_REST_OF_LINE})*)"
    for prefix in (_LINE_NUMBER, f"{_DIFF_PREFIX}?")
    for depth in (12, 10, 8, 6, 4, 2, 1)
)
_NEXT_FIELD = rf"{_QUOTE}?(?:{_NEWLINE}{_LINE_PREFIX}  |[\s,]|\\+n)+{_QUOTE}?"
_OPERATOR = r"[ \t]*[:=][ \t]*"
_SEPARATOR = rf"{_QUOTE}?{_OPERATOR}"
_LABEL = rf"\b(?i:name|key|header|ParameterKey){_SEPARATOR}{_QUOTE}?"
_VALUE_LABEL = rf"(?i:value|ParameterValue){_SEPARATOR}"
# A few plain fields may lie between two that belong together. A bracket or a list's dash ends the record.
_LATER_FIELD = rf"""(?:{_NEXT_FIELD}\w+{_SEPARATOR}(?:{_QUOTE}[^"'\n\\]*|[^\s"'\\,{{}}\[\]]+)){{0,3}}?{_NEXT_FIELD}"""
_NESTED = r"[\[{](?:[^\[\]{}]|[\[{](?:[^\[\]{}]|[\[{][^\[\]{}]*[\]}]?)*[\]}]?)*[\]}]?"
_ENCODED_ENTRY = rf"(?:[\s,+-]|\\+n|#[^\n]*\n)*{_QUOTE}?[\w.-]+{_QUOTE}?: ?{_QUOTE}?[\w+/=]*{_QUOTE}?"
_TYPE = re.compile(rb"(?i:text|value)|\d\d?\.\d\d?|[*\[\]]*[a-z]+\d?\.[A-Z][A-Za-z]+")
_LINE_START = r"(?:(?m:^)|\\n)"
_BAR = r"(?:\||\xe2\x94\x82|\\u2502)"
_DELIMITER = r"(?:[,\t|]|\\t)"
_HEADER_CELL = r'(?:(?:,[\w"\\]|[\t|]|\\t)(?:[\w "-]|\\")*)'
_USER = r"(?:[A-Za-z][\w.@-]*)?:"
_FIXED_PASSWORD = r"(?:x-oauth-basic|x-oauth-token|api_token|[xX])?"
_TO_APOSTROPHE = rf"([^\s'/](?:{_APOSTROPHE}|[^'\n])*)"
_SCHEME = r"(?i:bearer|basic|token|digest|negotiate|ntlm|apikey|bot|ssws|oauth|splunk|[a-z-]*key|[a-z-]+token)"
_ARGUMENT = rf"""(?:{_QUOTED}|([^\s"'\\-](?:[^\s"']|'\w|{_APOSTROPHE})*))"""
_CALL_ARGUMENT = r"\s*[^,()\s][^,()\n]*,(?:\s|\\+[nrt])*"
_STRING_ARGUMENT = r"""\\*["']([^"'\\\n]+)"""
# Several words are one value if nothing follows them in their line or string.
_LETTERS = r"[\w!?@$%^&*+~.\x80-\xff-]+"
_WORD = rf"{_LETTERS}(?:(?:'|{_APOSTROPHE}){_LETTERS})*"
_PHRASE = rf"""({_WORD}(?: {_WORD})+)(?:\r?(?m:$)|\\+[rn]|\\*["'](?:\W|\z)|\t|\}}|\xef\xbf\xbd)"""
_SCRIPT = rf"(?:-l?c|command{_SEPARATOR}) ?{_QUOTE}"
_PHRASE_START = rf"""(?:{_SCRIPT}|{_LINE_START}|\t|\\t|\d[:)-]|[<>"'{{]|: \w+,|\xef\xbf\xbd)[ \t+-]*"""
_ROW = re.compile(rb"(?:[^\r\n\\]|\\++[^\r\nrn\\])+|\\++[rn]?")
_CELL_DELIMITER = re.compile(rb"[,\t|]|\\+t")
_HEADER_UNDERLINE = re.compile(rb"(?:\r?\n|\\+n)[|+: ]*---")
_PLAIN_WORDS = re.compile(r"[^\W_]+(?:[ ._-][^\W_]+){0,7}")
_BASE64_VALUE = re.compile(rb""":[ \\"']*+([A-Za-z0-9+/]{6,}+={0,2})""")

# A password is the argument that follows each of these.
_PASSWORD_COMMAND_PREFIXES = (
    r"(?:un)?zip (?:-\w+ )*-P |7za? [^\n]*? -p|openssl (?:enc|aes)[^\n]*? -k |vault (?:login|operator unseal) ",
    r"(?:ipmitool|mosquitto_[ps]ub) [^\n]*?-P |snmp(?:walk|get|set) [^\n]*?-c |snmp-server community ",
    r"rabbitmqctl (?:add_user|change_password) \S+ |wpa_passphrase \S+ |auth-pass \S+ |/user:\S+ ",
    r"enable (?:secret|password) \d |rootpw[ \t]+|bindpw[ \t]+|masterauth |IDENTIFIED (?:WITH \w+ )?BY ",
    r"(?:pac|tacacs-server|radius-server) key (?:\d )?",
    r"(?:sqlplus |oracle:thin:)\w+/|smbclient [^\n]*?-U ?[\w.\\/]+%|lftp [^\n]*?-u \w+,|https? (?:-a|--auth) \w+:",
)
_PASSWORD_TRANSLATIONS = "|".join(
    escape_bytes(form.encode())
    for word in ("Passwort", "Kennwort", "ontraseña", "senha", "ot de passe", "ароль", "パスワード", "비밀번호")
    for form in sorted({word, json.dumps(word)[1:-1]})
)


def _is_non_assignment(name: bytes, operator: bytes, text: bytes) -> bool:
    """Whether a match is a path such as `auth::login`, a test result, or a file name and line number from grep."""
    if operator == b":" and (line := re.match(rb"\d+:([^:]*)", text)):
        return not _measure_non_word(line[1])
    if name == b"PASS" and operator == b": ":
        return re.search(rb"^(Test|Example|Fuzz|Benchmark)[A-Z_]|(test|spec)s?[_./-][a-z]|[_./-]test", text) is not None
    return operator == b":" and re.match(rb":[A-Za-z_{<*]", text) is not None


def _measure_literal(name: bytes, value: bytes) -> int:
    return len(value) if is_secret(get_sensitivity(name.decode()), value.decode()) else 0


def _measure_unquoted_word(name: bytes, operator: bytes, text: bytes) -> int:
    if _is_non_assignment(name, operator, text):
        return 0
    value = _UNQUOTED_TRAILER.sub(b"", text)
    if get_sensitivity(name.decode()) is Sensitivity.WEAK:
        # A password may hold a backslash. In a key it begins an escape, such as that of the line's end.
        value = value.partition(b"\\")[0]
    if not _measure_literal(name, value) or is_placeholder(text.decode()):
        return 0
    is_statement = b" =" in operator or text.endswith((b",", b";", b")", b"):"))
    return 0 if is_code(name.decode(), value.decode(), is_statement=is_statement) else len(value)


def _measure_unquoted_value(name: bytes, operator: bytes, text: bytes) -> int:
    value, _, next_word = text.partition(b" ")
    level = get_sensitivity(name.decode())
    # Most matches end here, such as `"input_tokens": 1200`.
    if not level or (level is Sensitivity.WEAK and len(value) < MIN_KEY_LENGTH):
        return 0
    if operator.startswith(b": ") and next_word.isalpha() and is_message(name.decode(), value.decode()):
        return 0
    return _measure_unquoted_word(name, operator, value)


def _measure_row_value(name: bytes, value: bytes) -> int:
    """Skips a schema or a struct, which has the same two columns with a type in the second."""
    if is_code(name.decode(), value.decode(), is_statement=True) or _TYPE.fullmatch(value):
        return 0
    return _measure_certain_value(name, value) or _measure_pair(name, value)


def _measure_certain_value(name: bytes, value: bytes) -> int:
    return _measure_literal(name, value) if get_sensitivity(name.decode()) is Sensitivity.CERTAIN else 0


def _measure_list_items(name: bytes, items: bytes) -> int:
    """Skips the `secrets` list of Docker Compose, which contains only names."""
    return 0 if name == b"secrets" and re.fullmatch(rb"[a-z_\s-]+", items) else _measure_certain_value(name, items)


def _measure_phrase(prefix: bytes, name: bytes, operator: bytes, value: bytes) -> int:
    first, *other_words = value.split(b" ")
    if operator == b"=" and (prefix.startswith((b"-c", b"-lc", b"command")) or re.search(rb" --?[A-Za-z]", value)):
        return 0  # The variable is set for a command, which follows it.
    if (name == b"passwd" or prefix.strip(b" \t+-")) and b":" in operator and is_message(name.decode(), first.decode()):
        return 0
    has_keyword = not {b"if", b"or", b"and"}.isdisjoint(other_words)
    return _measure_certain_value(name, value) if _measure_unquoted_word(name, b" =", first) and not has_keyword else 0


def _measure_value(value: bytes) -> int:
    """Masks the whole `value`, unless it is a placeholder."""
    return 0 if is_placeholder(value.decode()) else len(value)


def _measure_flagged_value(value: bytes) -> int:
    return 0 if value.rstrip(b",") in (b"{", b"[") else _measure_value(value.rstrip(b","))


def _measure_non_word(value: bytes) -> int:
    return _measure_value(value) if is_non_word(value.decode()) else 0


def _measure_opaque_value(value: bytes) -> int:
    return len(value) if is_opaque(value.decode()) else 0


def _measure_pair(name: bytes, value: bytes) -> int:
    """Skips a plain word, since two consecutive strings are often two names, as in `("password", "email")`."""
    return _measure_literal(name, value) if _measure_non_word(value) else 0


def _measure_following_string(prefix: bytes, name: bytes, value: bytes) -> int:
    """After a flag, or in a list of pairs, also masks a plain word, unless it is itself a sensitive name."""
    is_flag = (prefix + name).lstrip(b"([ \\\"'").startswith(b"--") and not value.startswith(b"-")
    is_item = len(re.findall(rb"[][()]", prefix)) == 2
    if (is_flag or is_item) and not get_sensitivity(value.decode()):
        return _measure_certain_value(name, value) or _measure_pair(name, value)
    return _measure_pair(name, value)


def _find_secret_cells(header: bytes, rows: bytes) -> Iterator[ByteRange]:
    """Yields the spans in `rows` of the secrets in the sensitive columns of `header`.

    Columns are counted from the right: to see a header from its start, a stream would have to buffer every line.
    """
    delimiter = _CELL_DELIMITER.findall(header)[0]
    levels = [get_sensitivity(name.decode()) for name in reversed(header.split(delimiter))]
    # Without a line of dashes, a row of bars may be any row of a table that documents fields.
    is_header = delimiter != b"|" or _HEADER_UNDERLINE.match(rows) is not None
    for row in _ROW.finditer(rows):
        end, cells = row.end(), row[0].split(delimiter)
        is_record = is_header and len(cells) >= len(levels) and (delimiter == b"|" or b", " not in row[0])
        for level, cell in zip(levels, reversed(cells), strict=False):
            start, value = end - len(cell), cell.strip(b' "`\\')
            if level and _is_secret_cell(level, value.decode(), is_record=is_record):
                yield start + cell.index(value), start + cell.index(value) + len(value)
            end = start - len(delimiter)


def _is_secret_cell(level: Sensitivity, value: str, *, is_record: bool) -> bool:
    """Code and prose contain commas and bars too, so plain words are secrets only in a row that `is_record`."""
    if not is_secret(level, value):
        return False
    if is_record and level is Sensitivity.CERTAIN and _PLAIN_WORDS.fullmatch(value):
        return not get_sensitivity(value) and ("." in value or not is_expression(value))
    return " " not in value and is_non_word(value) and not is_expression(value[:256])


def _find_encoded_values(entries: bytes) -> Iterator[ByteRange]:
    """Yields the spans of base64 text and keys. A Kubernetes Secret's `kind` may follow its data, or be missing."""
    for entry in _BASE64_VALUE.finditer(entries):
        if len(value := entry[1]) % 4 == 0:
            is_text = re.fullmatch(rb"[ -~\s]+", base64.b64decode(value))
            if is_text or (len(value) >= 16 and is_random(value.decode())):
                yield entry.span(1)


_RULES = (
    # JSON, YAML, TOML, INI, .env, headers, query strings and assignments in code.
    Rule(
        rf"{_FIRST_NAME}{_ASSIGN}{_BLANKS}{_QUOTED}",
        _measure_literal,
        hint=rf"""{NAME_ENDING}{_ASSIGN}{_BLANKS}[bru$]?["'`\\&]""",
        is_delimited=True,
    ),
    Rule(rf"""{_NAME}{_ASSIGN} ?\(?\r?\n[ \t]*["']([^"'\n]+)""", _measure_certain_value),
    Rule(rf"{_FIRST_NAME}({_ASSIGN}{_BLANKS}){_UNQUOTED}", _measure_unquoted_value, hint=NAME_ENDING + _ASSIGN),
    Rule(rf'{_NAME}{_ASSIGN} \\?"[^"\n]*" -> {_QUOTED}', _measure_literal),
    Rule(rf"(?i:secret_?id)(?:{_SEPARATOR}{_QUOTE}?| +)(\w{{8}}(?:-\w{{4}}){{3}}-\w{{12}})"),
    Rule(rf"{_NAME} \d+( ?[:=] ?){_UNQUOTED}", _measure_unquoted_value),
    Rule(rf"({_PHRASE_START}){_NAME}({_OPERATOR}){_PHRASE}", _measure_phrase, hint=NAME_ENDING + _OPERATOR + _PHRASE),
    Rule(rf"{_NAME}: *[|>][+-]?{_NEWLINE}(?:{_BLOCK})", _measure_literal, hint=rf"{NAME_ENDING}: *[|>]"),
    Rule(rf"{_NAME}:\r?\n{_LINE_PREFIX}? +([^\s:(.=]+)(?:\r?\n|\z)", _measure_pair),
    Rule(rf"{_NAME}:{_NEXT_LINE} *- ([^\s:]+(?:{_NEXT_LINE} *- [^\s:]+)*)(?:\r?\n|\z)", _measure_list_items),
    Rule(rf"{_NAME}{_ASSIGN} ?\[\s*{_QUOTE}((?:[^\[\]\n]|\n +)*[^\[\]\s\"'\\,])", _measure_certain_value),
    # Name and value side by side: Kubernetes, HAR, XML attributes, tuples, calls and argument lists.
    Rule(
        rf"{_LABEL}[\w./-]*?{_NAME}{_LATER_FIELD}{_VALUE_LABEL}(?:{_PHRASE}|{_ARGUMENT})",
        _measure_literal,
        hint=rf"{_LABEL}[\w./-]*{NAME_ENDING}",
    ),
    Rule(
        rf"((?:\[|[)\]],)\s*[(\[] ?b?{_QUOTE}|[(\[] ?b?{_QUOTE}|{_QUOTE}--){_NAME}{_QUOTE}(?:, ?| \[\d+\]=){_QUOTED}",
        _measure_following_string,
        hint=rf"{NAME_ENDING}{_QUOTE}(?:,| \[)",
    ),
    Rule(rf"<(?:\w+:)?{_NAME}(?: [^<>\n]*)?>\s*(?:<!\[CDATA\[([^\]]+)|([^<\s][^<\n]*)\s*</)", _measure_literal),
    Rule(rf"""(?:name|key)=["']{_NAME}["']>([^<\n]+)</""", _measure_literal),
    Rule(rf"<{_NAME}>\s*<Value>([^<\n]+)", _measure_literal),
    Rule(rf"<key>{_NAME}</key>\s*<string>([^<\n]+)", _measure_literal),
    Rule(rf"""{_NAME}":? ?\{{\s*"?(?:value|default)"?[ \t]*[:=] ?"([^"\n]+)""", _measure_literal),
    Rule(
        r"""(?i:"value"): ?"([^"\n]+)",\s*(?i:"name"|"key"): ?"[\w.-]*(?i:password|secret|token|api_?key)\"""",
        _measure_value,
    ),
    Rule(rf"{_BAR} *{_NAME} *{_BAR} *`?([^\s|`]+)`? *{_BAR}", _measure_pair),
    # A record that flags its value as secret: AWS SSM, Terraform, the variables of CI services.
    Rule(rf"{SECRET_FLAG}{_LATER_FIELD}{_VALUE_LABEL}{_ARGUMENT}", _measure_flagged_value, hint=SECRET_FLAG),
    Rule(rf"{_VALUE_LABEL}{_ARGUMENT}{_LATER_FIELD}{SECRET_FLAG}", _measure_flagged_value, hint=SECRET_FLAG),
    Rule(rf"""sensitive": ?true,\s*"type": ?\[(?:[\s\[\]{{}}:,]|"[\w.-]+")*?"value": ?({_NESTED})""", hint=SECRET_FLAG),
    Rule(rf'vault\.azure\.net/secrets/[^{{}}]*?(?:\{{[^{{}}]*\}}[^{{}}]*?)?"{_VALUE_LABEL}{_QUOTED}', _measure_value),
    Rule(r"SecureString(?:\t|\\t| *\|+ *)([^\s|\\]{4,})", _measure_value),
    # Kubernetes Secrets.
    Rule(rf"(?:\b|\\n)data{_QUOTE}?: ?\{{?((?:{_ENCODED_ENTRY})+)", find_spans=_find_encoded_values),
    Rule(rf"stringData{_QUOTE}?:(?:{_NEWLINE}(?:{_BLOCK})| ?\{{([^{{}}]+))", hint="stringData"),
    # Tables, with the name at the start of a row or above a column.
    Rule(rf"{_LINE_START}{_NAME}(?: [ \t]+|\t|\\t)([^\s\\=:#]\S*?)(?:{_NEWLINE}|\z|\"\}}?\z)", _measure_row_value),
    Rule(
        rf'((?:,|[\t|] *|\\t)(?:\\?")?(?:\w+ ){{0,2}}[\w.-]*{NAME_ENDING}(?:\\?")? *'
        rf'|[\w.-]*{NAME_ENDING}(?:\\?")? *{_HEADER_CELL}+)'
        rf"((?:{_NEWLINE}[-+]+)?(?:{_NEWLINE}{_REST_OF_LINE}{_DELIMITER}{_REST_OF_LINE})+)",
        find_spans=_find_secret_cells,
        hint=rf'{NAME_ENDING}(?:\\?")? *{_HEADER_CELL}*(?:{_NEWLINE}[-+]+)?{_NEWLINE}{_REST_OF_LINE}{_DELIMITER}',
    ),
    # A literal in code that is wrapped in a call, or is a default.
    Rule(rf"""{_NAME}(?: ?[:=] ?(?:Secret\w*\(|[\w.]+ (?:\|\||\?\?|or) )|\()["']([^"'\s]+)["']""", _measure_pair),
    Rule(rf"""{_NAME}(?: ?[=!]==? ?| is )\\*["']([^"'\\\s]{{4,}})""", _measure_certain_value),
    Rule(r"""(?:auth ?= ?|BasicAuth)\(["'][^"'\n]*["'], ?["']([^"'\n]+)""", _measure_value),
    Rule(
        r"(?:\.login|NetworkCredential(?:\]::new)?|PasswordAuthentication|getConnection)"
        r"""\((?:[^,()\n]+, ?){1,2}""" + _STRING_ARGUMENT,
        _measure_non_word,
    ),
    Rule(
        rf"(?:NetworkCredential(?:\]::new)?|PasswordAuthentication)\({_CALL_ARGUMENT}{_STRING_ARGUMENT}", _measure_value
    ),
    Rule(
        rf"(?:mysqli?_p?connect|DBI(?:->|\.)connect|DirectoryEntry)\((?:{_CALL_ARGUMENT}){{2}}{_STRING_ARGUMENT}",
        _measure_value,
    ),
    # After a user name, in a connection string or in Gradle's syntax, even a value that looks like code is a password.
    Rule(
        r"""(?i:(?:user ?id|uid|username)=[^;\n]*; ?(?:password|pwd))=([^\s;"'\\]+);""",
        _measure_value,
        hint=r"(?i:; ?p(?:assword|wd)=)",
    ),
    Rule(rf"""username {_QUOTE}[^"'\n]*["']{_NEXT_LINE}[ \t]*password {_STRING_ARGUMENT}""", _measure_value),
    # Bundler names the variable after the gem server's host.
    Rule(rf"""\bBUNDLE_[A-Z0-9_]*__[A-Z]+{_SEPARATOR}{_QUOTE}?([^\s"'\\:/]+:[^\s"'\\/]+)""", _measure_value),
    Rule(rf"""{_NAME}(?: <-| string =|["'], )? \\*["']([^\s"'\\]+)""", _measure_pair),
    Rule(rf"""form-data; name={_QUOTE}{_NAME}{_QUOTE}(?:\r?\n|\\r\\n){{2}}([^\r\n\\]+)""", _measure_literal),
    # The private parts of a JSON Web Key.
    Rule(rf"{_QUOTE}(?:d|p|q|dp|dq|qi|k){_QUOTE}: ?{_QUOTE}([\w-]{{43,}})", _measure_non_word),
    # Headers whose value has spaces in it.
    Rule(rf"""(?i:authorization){_ASSIGN}[ \t]*{_SCHEME} +((?:[^\s"'\\`]|'\w)+)""", _measure_value),
    Rule(rf"""(?i:cookie){_ASSIGN}[ \t]*([\w.-]+=(?:[^\n\r"'\\]|="[^"\n]*")*[^\s"'\\])""", _measure_value),
    Rule(r"_session=([\w%-]{32,})", _measure_non_word),
    Rule(r"(?i:following password) [^\n:]*:\s+(\S{8,})", _measure_non_word),
    Rule(r"\b(?i:bearer) +([\w.~+/-]{12,}=*)", _measure_non_word),
    # URLs. A password may contain an @, so it extends to the last one.
    Rule(r""":(?://|\\/\\/)[^\s:/"'<>]*:([^\s/"<>]+|[^\s/"<>@]*[^\s\d/"<>@][^\s/"<>@]*/[^\s"<>@]*)@""", _measure_value),
    Rule(r"://([A-Za-z0-9_-]{24,})@", _measure_non_word),
    # Some services take the token as the user name, with an empty or fixed password.
    Rule(rf"://([\w.~%+=-]{{8,}}):{_FIXED_PASSWORD}@", _measure_value, hint=rf":{_FIXED_PASSWORD}@"),
    Rule(rf"""(?:\B-u ?|--user[ =]){_QUOTE}?([^\s"'\\:$]{{8,}}):{_FIXED_PASSWORD}(?:[\s"'\\]|\z)""", _measure_value),
    Rule(r"(?:azurewebsites\.net/[^\s?]*\?(?:\S*&)?code=|/hooks/(?:catch/\d+/)?)([\w%=-]{20,})", _measure_opaque_value),
    Rule(r"hooks\.zapier\.com/hooks/catch/\d+/(\w+)"),
    # A wallet's recovery phrase.
    Rule(rf"(?i:mnemonic|(?:seed|recovery)[_ -]?phrase){_SEPARATOR}{_QUOTE}?((?:[a-z]{{3,8}} ){{11,}}[a-z]{{3,8}})"),
    Rule(r"\b\w+:([^\s:@]+)@tcp\(", _measure_value, hint=r"@tcp\("),
    # Commands.
    Rule(
        rf"(?:--|\B-|\bENV |\bsetenv |\bsetx |\bset |git config (?:--\w+ )*){_NAME}( +){_ARGUMENT}",
        _measure_unquoted_word,
    ),
    Rule(
        rf"""(?:\B-u ?|--(?:proxy-)?user[ =])(?:'{_USER}{_TO_APOSTROPHE}|(?:\\*")?{_USER}([^\s"'/\\][^\s"']*))""",
        _measure_value,
    ),
    Rule(rf"(?:mysql|mariadb)\w* (?:-[^\n]*? )?(?:-p{_ARGUMENT}|'-p{_TO_APOSTROPHE})", _measure_value),
    Rule(rf"(?:sshpass|(?:docker|podman|az|oc|registry) login|mongo\w*) (?:[^\n]*? )??-p ?{_ARGUMENT}", _measure_value),
    Rule(
        rf"(?:redis-cli (?:-[^\n]*? )?-a |sqlcmd [^\n]*?-P ?|requirepass |-pass(?:in|out)? pass:){_ARGUMENT}",
        _measure_value,
    ),
    Rule(r"\b(?:(?i:identified by)|PASSWORD|(?i:with password)) '([^'\n]+)", _measure_value),
    Rule(
        rf"(?:(?:secret set|put-parameter) [^\n]*?(?:--body|--value|-b) |ldap[a-z]+ -[^\n]*? -w ){_ARGUMENT}",
        _measure_value,
    ),
    Rule(rf"htpasswd -\w*b\w* \S+ \S+ {_ARGUMENT}", _measure_value),
    Rule(rf"(?:{'|'.join(_PASSWORD_COMMAND_PREFIXES)}){_ARGUMENT}", _measure_non_word),
    Rule(r"""echo \\*["']?\w+:([^\s"'\\]+)\\*["']? ?\| ?(?:sudo )?chpasswd""", _measure_value),
    Rule(rf"(?:(?i:psexec)[^\n]*? -p |schtasks [^\n]*?/(?i:rp) ){_ARGUMENT}", _measure_value),
    Rule(rf"ConvertTo-SecureString (?:-String )?{_ARGUMENT}", _measure_value),
    Rule(r"""echo (?:-n )?["']?([^\s"']+)["']? ?\| ?(?:sudo -S|[^\n|]*--password-stdin)""", _measure_value),
    # "Password" and "key" in Chinese, as UTF-8 and as JSON escapes.
    Rule(r"\xe5\xaf\x86(?:\xe7\xa0\x81|\xe9\x92\xa5)(?:[:=]|\xef\xbc\x9a|\xe6\x98\xaf) ?([!-~]{4,})", _measure_value),
    Rule(r"\\u5bc6\\u(?:7801|94a5)(?:[:=]|\\uff1a|\\u662f) ?([!#-\[\]-~]{4,})", _measure_value),
    Rule(rf"(?:{_PASSWORD_TRANSLATIONS}) ?(?:[:=]|\xef\xbc\x9a) ?([!-~]{{4,}})", _measure_non_word),
    # Prose, prompts, .pgpass and .netrc.
    Rule(
        r"""(?i:password|passphrase|api key|token|secret)(?: is:?| was| provided:)?[ \t]+["'`]?([^\s"'`(=\[{.,]{8,})""",
        _measure_non_word,
    ),
    Rule(r"(?i:password)(?: \w+){0,2} for \S+: (\S+)", _measure_non_word),
    Rule(r":(?:5432|\*):[\w*-]+:[A-Za-z][\w-]*:(\S+)", _measure_value),
    Rule(r"\blogin \S+\s+password (?:\x22([^\x22\n]+)|(\S+))", _measure_value),
)
CONTEXT_RULES = tuple(replace(rule, basis=DetectionReason.CONTEXT) for rule in _RULES)
