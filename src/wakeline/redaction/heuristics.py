"""Classifies field names by sensitivity, and values as secrets, code, placeholders or ids."""

import re
from enum import IntEnum
from functools import lru_cache

# Only this many characters at the end of a name are classified.
NAME_SUFFIX_LENGTH = 64
UUID = r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"

_ENVIRONMENTS = r"prod|production|staging|stage|dev|test|qa|uat|live|local"
_QUALIFIERS = rf"base|data|value|string|bytes|hash|b64|base64|hex|{_ENVIRONMENTS}|confirm(?:ation)?|\d+"

# Every sensitive name has such an ending. `get_sensitivity` makes the final decision.
NAME_ENDING = (
    r"(?i:(?:pass(?:word|wd|phrase|code)?|pwd?|secret|token|key|credential|cred|auth|authorization|cookie|pat"
    rf"|sig|signature|salt|jwt|psk|sessid|jsessionid|pepper)s?(?:[_.-]?(?:{_QUALIFIERS}))?"
    r"|(?:password|secret|token|api_key)_(?-i:[A-Z0-9_]+)|(?:password|_secret|api_?key)(?:[_-]|(?-i:[A-Z]))[a-z0-9_]+)"
)

# A field that flags the `value` of its record as secret.
SECRET_FLAG = (
    r"""(?i:\b(?:is_?)?(?:sensitive|secret|secure|masked)[\\"']* *[:=] *true"""
    r"""|type[\\"']* *[:=][ \\"']*(?:securestring|secret(?:_text)?|sensitive|encrypted|password|concealed))"""
)


class Sensitivity(IntEnum):
    """How strongly a name indicates that its value is a secret."""

    NONE = 0
    WEAK = 1  # `key`, `sig`: a secret only if the value looks random
    POSSIBLE = 2  # `password_replica`, `password_prompt`: a secret only if the value is not made of words
    LIKELY = 3  # `token`, `auth`: parsers and options use these words too
    CERTAIN = 4


_WORD_SEPARATOR = re.compile(r"[^A-Za-z0-9]+|(?<=[a-z0-9])(?=[A-Z])")
_QUALIFIER = re.compile(f"_?({_QUALIFIERS})$")
# Variables such as DB_PASSWORD_STAGING, and those that only describe a secret, such as DB_PASSWORD_FILE.
_VARIANT = re.compile(r"(_(PASSWORD|SECRET|TOKEN)|API_KEY)_[A-Z0-9_]+$")
_LOWER_CASE_VARIANT = re.compile(r"((^|_)(password|api_?key)|_secret)_[a-z0-9_]+$")
_DESCRIPTION = re.compile(
    r"_(FILE|PATH|DIR|UR[LI]|ENDPOINT|ID|ARN|NAME|ENV|VAR|TYPE|HEADER|PREFIX|KEY|RE|ERROR"
    r"|COUNT|LIMIT|BUDGET|SIZE|LENGTH|TTL|SECOND|MS)S?$"
)
_NAME_PATTERNS = {
    Sensitivity.NONE: re.compile(
        r"^(is|has|use|max|min|num|no|allow|with|include|existing)_|(^|_)(page|next|prev|continuation|pad|eos|bos|unk)_token$"
        r"|(public|pub|cache|idempotency|primary|foreign|partition|sort|trace|object|s3|(?<![a-z])(?:local)?host|(?<![a-z])row)_?keys?$"
        r"|^oldpwd$"
    ),
    Sensitivity.CERTAIN: re.compile(
        r"(pass(word|wd|phrase|code)|secret)s?$|(_|store|key)(pass|pwd|pw)$|(^|_)(authorization|credentials?|creds)$"
        r"|(api|access|secret|private|signing|encryption|master|account|license|subscription|client|auth)_?keys?$"
        r"|(pre_?shared|unseal|recovery)_?keys?$|(^|_)app_key$"
        r"|(access|refresh|auth|api|(^|_)id|bearer|session|bot|private|security|csrf|xsrf|git(hub|lab))_?tokens?$"
    ),
    Sensitivity.LIKELY: re.compile(r"token$|(^|_)(auth|pass|pwd?|psk|jwt|cookies?)$|sessid$|jsessionid$|_pepper$"),
    Sensitivity.WEAK: re.compile(r"(^|_)(key|sig|signature|salt|tokens|pat)$"),
}

_IDENTIFIER_NAME = re.compile(
    r"(^|_)((uu|gu|[cosu])?ids?|sha\d*|md5|hash|digest|checksum|integrity|etag|fingerprint|cursor|nonce|commit|rev"
    r"|revision|version|address|(page|next|continuation)_token|(pub|public|cache|idempotency)_?key)$"
)

_PLACEHOLDER = re.compile(
    r"\W*|\[REDACTED\]\S*|\$\{?[A-Z_]+\d?\}?|\$\{[\w.]+(:?\?.*|:-)?\}|\$\(.*|\$?\{\{.*|\{[\w.]*\}"
    r"|<[A-Za-z_ -]+>|%(\(\w+\))?[sr]|%\w+%|\$[a-z_]*(pass|pw|key|token|secret)[a-z_]*"
    r"|(?i:none|null|nil|undefined|true|false|bearer|basic)\s*"
    r"|#[0-9A-Fa-f]{6}|(?i:bearer|basic|token) (\[REDACTED\]|[$<{].*)"
    r"|(?:[~^]|[<>]=? ?)\d+(\.[\dx]+){1,2}(-[a-z]+[.\d]*)?|v?\d{1,3}(\.\d{1,3}){2}(-[a-z]+[.\d]*)?"  # a version
    r"|(~|\.\.?|/[a-z]+)(/\.?[a-z][a-z\d_.-]*)+"  # the path of the secret's file
    r"|read|write|inherit|include|omit|same-origin|(en|dis)abled|optional"  # a setting
    r"|KEY|TOKEN|API_KEY"  # a usage hint
    r"|EOF|(?i:timeout|expired|invalid|missing|unauthorized|forbidden|denied|not ?found)"  # an error status
)
_CODE = re.compile(
    r"[!*&(\[{]*([A-Za-z_$][A-Za-z_$]*(\d\d?[a-z]*)?(\??\.|::|->))*[A-Za-z_$]+(\d\d?[a-z]*)?[(\[].*"  # a call or index
    r"|[!*&(\[{]*[A-Za-z_$]+((\??\.|::|->)#?[A-Za-z_$]+)+\W*"  # an attribute
    r"|[(\[{][A-Za-z_]*\W*|[A-Z][A-Za-z]+<.*|[|>][+-]?"
    r"|(?i:str|string|bytes|int|bool|boolean|number|any|object|dict|list|optional|new|await|yield|lambda|function|async"
    r"|not|typeof|self|this|the|an?|if|yes|no|on|off|required|secretstr|value)\W*"
)
_DOTTED_WORDS = re.compile(r"[A-Za-z][a-z]{2,}(\.[A-Za-z][a-z]{2,})+")
_CODE_WORD = re.compile(
    r"(?i)^(self|this|cls|config|conf|cfg|settings|args|opts|options|params|props|process|env|var|local|data|module"
    r"|each|request|req|ctx|context|form|user|client|session|auth|creds|credentials|secrets|result|messages|values|inputs|types?)\."
    r"|\.(value|text|string|result|data|name|body|content|credentials|none|default)$"
)
_WORDS = re.compile(r"_*[A-Za-z][a-z]*([_A-Z]+[a-z]*){0,5}")
_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{40}|[a-z]{3}_[0-9a-f]{23}.*")
_WORD_LIKE = re.compile(r"[A-Z][a-z]+|[a-z]{3,}")
_PRONOUNCEABLE = re.compile(r"(?i)[^aeiouyjqz]{0,3}(?:[aeiouy]{1,2}[^aeiouyjqz]{0,3}+)++")
_HEX = re.compile(r"(?i)(0x)?[0-9a-f]+")
_WAKELINE_ID = re.compile(r"[a-z]{3}_[0-9a-f]{23}(?![0-9a-f])")
_UUID = re.compile(UUID)
_OPAQUE_CHARACTERS = re.compile(r"[\w+][\w+/.~:-]*=*", re.ASCII)
_OPAQUE_SECRET_NAME = re.compile(
    r"(.key|token|secret|password|credential)s?$|(^|_)(api|o?auth|pat|license|bearer|crumb|login)$"
)
# The key of a map, a table or a queue is an id.
_LOOKUP_KEY = re.compile(
    r"(^|_)(dedup|dedupe|lock|group|routing|shard|hash|unique|index|lookup|entity|item|node|parent|message|task"
    r"|job|event|call|step|run|execution|correlation|request|storage|file|issue|map|query)_?keys?$"
)
_RANDOM = re.compile(r"(?=.*\d.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z0-9]{14})")
MIN_KEY_LENGTH = 16
_KEY_LIKE = re.compile(rf"[\w+/=%:-]{{{MIN_KEY_LENGTH},}}")
# Words that follow "password: " in a message. After a token's name any word counts, since tokens are not words.
_MESSAGE_START = re.compile(
    r"(?i)at|must|cannot|can|could|should|too|is|does|connection|permission|access|context|file|files|compat|failed"
    r"|unable|unexpected|unknown|incorrect|wrong|bad|error|operation|input|terminal|inappropriate|authentication"
)


def split_words(name: str) -> list[str]:
    """Returns the lower-case words of a name in snake case, kebab case or camel case."""
    return _WORD_SEPARATOR.sub(" ", name).lower().split()


def get_sensitivity(name: str) -> Sensitivity:
    return _get_sensitivity(name[-NAME_SUFFIX_LENGTH:])


@lru_cache(maxsize=4096)
def _get_sensitivity(name: str) -> Sensitivity:
    words = _QUALIFIER.sub("", "_".join(split_words(name)))
    level = next((level for level, names in _NAME_PATTERNS.items() if names.search(words)), Sensitivity.NONE)
    if level is Sensitivity.NONE and _VARIANT.search(name) and not _DESCRIPTION.search(name):
        return Sensitivity.LIKELY
    if level is Sensitivity.NONE and _LOWER_CASE_VARIANT.search(words) and not _DESCRIPTION.search(words.upper()):
        return Sensitivity.NONE if _NAME_PATTERNS[Sensitivity.NONE].search(words) else Sensitivity.POSSIBLE
    # An upper-case name is an environment variable, not a parser's token.
    return Sensitivity.CERTAIN if level is Sensitivity.LIKELY and name.isupper() and "_" in name else level


def is_identifier_name(name: str) -> bool:
    """Whether a field of this name holds an id or a digest, which looks as random as a key."""
    return _IDENTIFIER_NAME.search("_".join(split_words(name[-NAME_SUFFIX_LENGTH:]))) is not None


def is_placeholder(value: str) -> bool:
    return len(value) < 256 and _PLACEHOLDER.fullmatch(value) is not None and not _is_punctuation_password(value)


def _is_punctuation_password(value: str) -> bool:
    return len(set(value)) > 5 and not any(map(str.isalnum, value))


def is_random(text: str) -> bool:
    """Whether `text` keeps switching between upper case, lower case and digits. Camel case is mostly words."""
    if text in (text.lower(), text.upper()):
        return False
    runs = re.findall(r"[A-Z]+|[a-z]+|\d+", text)
    words = [word for word in re.findall(r"[A-Z]?[a-z]{2,}", text) if re.search("[aeiouyAEIOU]", word)]
    return len(runs) > 0.3 * len(text) and sum(map(len, words)) < 0.7 * len(text)


def is_random_token(text: str) -> bool:
    """Stricter than `is_random`: excludes names with acronyms and numbers, such as `Ed25519PrivateKey`."""
    words = [word for word in _WORD_LIKE.findall(text) if _PRONOUNCEABLE.fullmatch(word)]
    return is_random(text) and sum(map(len, words)) < (0.5 if len(text) < 28 else 0.6) * len(text)


def is_non_word(value: str) -> bool:
    return re.search(r"\d|[a-z][A-Z]{1,2}[a-z]{1,2}[A-Z]|\w[!@#$%^&*]", value) is not None


def is_secret(level: Sensitivity, value: str) -> bool:
    """Whether the literal `value` is masked under a name of sensitivity `level`."""
    if level is Sensitivity.WEAK:
        if not _KEY_LIKE.fullmatch(start := value[:128]) or _ID.fullmatch(value):
            return False
        return _RANDOM.match(start) is not None or (len(value) >= 32 and is_random(start))
    if level is Sensitivity.NONE or is_placeholder(value):
        return False
    if level is Sensitivity.POSSIBLE:
        return len(value) >= 6 and " " not in value and (is_non_word(value) or _is_plain_password(value))
    return level is Sensitivity.CERTAIN or len(value) >= 6


def _is_plain_password(value: str) -> bool:
    return len(value) >= 12 and value.isalpha() and value.islower() and not get_sensitivity(value)


def is_opaque_secret_name(name: str) -> bool:
    """Whether any value that `is_opaque` is a secret under this name, even one with the form of a UUID or a digest."""
    return _is_opaque_secret_name(name[-NAME_SUFFIX_LENGTH:])


@lru_cache(maxsize=4096)
def _is_opaque_secret_name(name: str) -> bool:
    words = "_".join(split_words(name))
    if _NAME_PATTERNS[Sensitivity.NONE].search(words) or _LOOKUP_KEY.search(words) or is_identifier_name(name):
        return False
    return _OPAQUE_SECRET_NAME.search(words) is not None


def is_opaque(value: str) -> bool:
    """Whether `value` is machine-generated: a UUID, or a long run in which letters and digits are interleaved."""
    if len(value) < 16 or not _OPAQUE_CHARACTERS.fullmatch(value) or _WAKELINE_ID.match(value):
        return False
    if _UUID.search(value):
        return "/" not in value
    run = max(re.split(r"[^A-Za-z0-9]", value := value[:256]), key=len)
    transition_count = len(re.findall(r"(?=[A-Za-z]\d|\d[A-Za-z])", run))
    if transition_count and len(run) >= (16 if is_hexadecimal(run) else 24):
        return len(run) >= 32 or run in (run.lower(), run.upper()) or is_random_token(run)
    if len(run) >= 16 and run in (run.lower(), run.upper()):
        return transition_count >= 2
    return len(run) >= 7 and is_random_token(re.sub(r"[^A-Za-z0-9]", "", value)) and is_random(run)


def is_hexadecimal(text: str) -> bool:
    return _HEX.fullmatch(text) is not None


def is_expression(value: str) -> bool:
    return _CODE.fullmatch(value) is not None


def is_message(name: str, value: str) -> bool:
    """Whether `value`, which more words follow, begins a sentence, as in `failed to get secret: connection refused`."""
    if re.fullmatch("<[a-z]+", value):
        return True
    if name.isupper():
        return False
    is_token_name = re.search(r"(?i)(token|credentials?|auth|secrets)$", name)
    return bool((is_token_name and re.fullmatch(r"[A-Z]?[a-z]{1,11}", value)) or _MESSAGE_START.fullmatch(value))


def _is_dotted_password(value: str) -> bool:
    """Whether `value` is plain words joined by dots, of which none names a secret or an object that holds settings."""
    return _DOTTED_WORDS.fullmatch(value) is not None and not _CODE_WORD.search(value) and not get_sensitivity(value)


def is_code(name: str, value: str, *, is_statement: bool) -> bool:
    """Whether an unquoted value is an expression or a type, as in `password=password` or `token = lexer.next()`.

    `is_statement` means that it is punctuated like code. Only then is a word classified as a variable by its form.
    """
    if is_expression(value):
        return not (get_sensitivity(name) is Sensitivity.CERTAIN and _is_dotted_password(value))
    if name.lower() == "pwd":
        return value.startswith("/") or value == name
    if not _WORDS.fullmatch(value) or (name.isupper() and "_" not in value):
        return False
    if name.lower().replace("_", "").endswith(value.lower().replace("_", "")):
        return True
    if get_sensitivity(name) < Sensitivity.CERTAIN:
        return is_statement or len(value) < 8
    is_compound = len(_WORD_SEPARATOR.split(value)) > 1
    return is_statement and (
        "self." in name or "this." in name or (is_compound and get_sensitivity(value) > Sensitivity.NONE)
    )
