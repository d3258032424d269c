"""Masks the keys and values of JSON data one by one, which preserves its structure."""

import math
import re
from functools import lru_cache
from typing import Any, NamedTuple

from wakeline.core.limits import MAX_JSON_DEPTH
from wakeline.redaction.heuristics import (
    NAME_SUFFIX_LENGTH,
    SECRET_FLAG,
    Sensitivity,
    get_sensitivity,
    is_expression,
    is_identifier_name,
    is_non_word,
    is_opaque,
    is_opaque_secret_name,
    is_placeholder,
    is_secret,
)
from wakeline.redaction.scanner import MASK, Scanner

_EDIT_TEXT_FIELDS = frozenset(
    prefix + suffix for prefix in ("old", "new") for suffix in ("_text", "Text", "_string", "String", "_str")
)
_EDIT_PATH_FIELDS = ("path", "file_path", "filePath")
_CONFIG_PATH = re.compile(r"(?i)\.(env|ya?ml|toml|ini|json|conf|cfg|properties|tfvars|xml)\b|(rc|pass|credentials)$")
_MIXED_CHARACTERS = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)")
_LEADING_VALUE = re.compile(r"""[\s=:]*+["']?(?![\w.-]*+(?::|=[^=\s]))([^\s"']++)["']?[,;]?[ \t]*+(?:\r?\n|$)""")

_MAX_OPAQUE_LENGTH = 512
_TOO_DEEP = "[nested too deep]"
_LABEL_FIELDS = ("name", "Name", "key", "Key", "header", "ParameterKey")
_VALUE_FIELDS = ("value", "Value", "values", "ParameterValue")
_WEB_KEY_PARTS = frozenset(("d", "p", "q", "dp", "dq", "qi", "k"))
_KUBERNETES_DATA = ("data", "stringData")
_SECRET_IDS = ("secret_id", "SecretID")
_CONTEXTUAL_FIELDS = frozenset((*_VALUE_FIELDS, *_WEB_KEY_PARTS, *_KUBERNETES_DATA, *_SECRET_IDS, *_EDIT_TEXT_FIELDS))
_SECRET_FLAG = re.compile(SECRET_FLAG + "$")
_DESCRIPTIVE_NAME = re.compile(r"(?i)(user|name|login|email|host|port|region|type|scope|provider|database|project)$")
# Constants, since looking up an enum's member or building a union for each value is measurably slow.
_NONE, _WEAK, _POSSIBLE, _LIKELY, _CERTAIN = Sensitivity
_NUMBER_TYPES, _ARRAY_TYPES = (int, float), (list, tuple)


class _FieldName(NamedTuple):
    level: Sensitivity
    is_opaque_secret: bool
    is_identifier: bool


def _mask_edit(fields: dict[Any, Any]) -> tuple[dict[Any, Any], list[str]]:
    """Masks the leading value of an edit's old and new text if either could be a password.

    An edit may quote a value and its replacement without the name that they have in the file. Also returns the values
    to learn: only those with both cases and a digit, since most others are names or versions.
    """
    texts = {name: text for name in _EDIT_TEXT_FIELDS if isinstance(text := fields.get(name), str)}
    values = {name: value for name, text in texts.items() if (value := _LEADING_VALUE.match(text))}
    paths = map(fields.get, _EDIT_PATH_FIELDS)
    is_config = any(isinstance(path, str) and _CONFIG_PATH.search(path) for path in paths)
    if not any(_is_possible_password(value[1], is_config=is_config) for value in values.values()):
        return fields, []
    masked = {key: texts[key][: value.start(1)] + MASK + texts[key][value.end(1) :] for key, value in values.items()}
    return fields | masked, [value[1] for value in values.values() if is_config and _MIXED_CHARACTERS.match(value[1])]


def _is_possible_password(word: str, *, is_config: bool) -> bool:
    if len(word) < 6 or is_placeholder(word):
        return False
    if is_config:
        return len(word) >= 8 or is_non_word(word)
    return len(word) >= 8 and is_non_word(word) and not is_expression(word[:256])


@lru_cache(maxsize=4096)
def _classify_name(name: str) -> _FieldName:
    return _FieldName(get_sensitivity(name), is_opaque_secret_name(name), is_identifier_name(name))


def _is_in_key_vault(fields: dict[Any, Any]) -> bool:
    return isinstance(id := fields.get("id"), str) and ".vault.azure.net/secrets/" in id


def _is_opaque_text(value: Any) -> bool:
    return isinstance(value, str) and len(value) <= _MAX_OPAQUE_LENGTH and is_opaque(value)


class DataMasker:
    """Makes a masked copy of one value, as strict JSON data. `changed` says whether the copy differs from it.

    With `by_name`, values under sensitive names are masked too, and collected in `named_values`. `candidates` holds the
    values to learn, which exclude the user name, region and the like of a record that is masked whole.
    """

    __slots__ = ("_by_name", "_clean_texts", "_scanner", "candidates", "changed", "named_values")

    def __init__(self, scanner: Scanner, *, by_name: bool) -> None:
        self._scanner = scanner
        self._clean_texts = scanner.get_clean_texts()
        self._by_name = by_name
        self.changed = False
        self.named_values: list[str | float] = []
        self.candidates: list[str] = []

    def mask_value(self, value: Any, level: Sensitivity = _NONE, depth: int = 0) -> Any:
        if isinstance(value, str):
            return self._mask_secret(value) if level and is_secret(level, value) else self._mask_text(value)
        if isinstance(value, dict) and depth < MAX_JSON_DEPTH:
            return self._mask_object(value, level, depth + 1)
        if value is None or value is True or value is False:
            return value
        if isinstance(value, _NUMBER_TYPES):
            return self._mask_number(value, level)
        if depth >= MAX_JSON_DEPTH:
            return self._record_change(_TOO_DEEP)
        if isinstance(value, _ARRAY_TYPES):
            return self._mask_array(value, level, depth + 1)
        return self._record_change(self.mask_value(str(value), level))

    def _mask_text(self, text: str, *, is_identifier: bool = False) -> str:
        masked = self._scanner.mask_text(text, is_identifier=is_identifier)
        return text if masked == text else self._record_change(masked)

    def _mask_number(self, number: float, level: Sensitivity) -> Any:
        if level is _CERTAIN:
            return self._mask_secret(number)
        if isinstance(number, float):
            return number if math.isfinite(number) else self._record_change(str(number))
        if number.bit_length() > 4096:
            return self._record_change("[number too long]")
        # A configured secret may be all digits.
        return self._record_change(MASK) if abs(number) > 999 and MASK in self._mask_text(str(number)) else number

    def _mask_object(self, fields: dict[Any, Any], level: Sensitivity, depth: int) -> dict[str, Any]:
        masked: dict[str, Any] = {}
        # An object under a name such as `auth` contains a method and a user name as well as the secret.
        inherited = _WEAK if level in (_POSSIBLE, _LIKELY) else level
        ignores_siblings = not self._by_name or _CONTEXTUAL_FIELDS.isdisjoint(fields)
        if not ignores_siblings and not fields.keys().isdisjoint(_EDIT_TEXT_FIELDS):
            edited, words = _mask_edit(fields)
            self.changed |= edited is not fields
            self.candidates += words
            fields = edited
        clean_texts, by_name = self._clean_texts, self._by_name
        for name, value in fields.items():
            if name in clean_texts:
                text_name = key = name
            else:
                key = self._mask_text(text_name := name if isinstance(name, str) else self._record_change(str(name)))
            while key in masked:
                key = self._record_change(f"{key} ({len(masked)})")
            level, is_opaque_secret, is_identifier = _classify_name(text_name[-NAME_SUFFIX_LENGTH:])
            if not by_name:
                level = _NONE
            elif is_opaque_secret and max(inherited, level) <= _WEAK and _is_opaque_text(value):
                level = _CERTAIN
            if inherited:
                level = max(inherited, level)
            if not ignores_siblings:
                level = max(level, self._get_sibling_sensitivity(name, fields))
            if level:
                candidate_count = len(self.candidates)
                masked[key] = self.mask_value(value, level, depth)
                if inherited and _DESCRIPTIVE_NAME.search(key):
                    del self.candidates[candidate_count:]
            elif isinstance(value, str):
                masked[key] = value if value in clean_texts else self._mask_text(value, is_identifier=is_identifier)
            else:
                masked[key] = self.mask_value(value, level, depth)
        return masked

    def _get_sibling_sensitivity(self, name: Any, fields: dict[Any, Any]) -> Sensitivity:
        """Returns the sensitivity that the other `fields` of its object give to the field `name`."""
        if name in _VALUE_FIELDS:
            if len(fields) == 1:
                return _NONE
            flags = (f"{key}:{value}" for key, value in fields.items() if isinstance(value, str | bool))
            if any(len(flag) < 64 and _SECRET_FLAG.search(flag) for flag in flags) or _is_in_key_vault(fields):
                return _CERTAIN
            return max(self._get_name_sensitivity(fields.get(label)) for label in _LABEL_FIELDS)
        if name in _SECRET_IDS:
            # A UUID is Vault's or Consul's credential. Anything else is the name of a secret.
            return _CERTAIN if re.fullmatch("[0-9a-f-]{36}", str(fields[name])) else _NONE
        is_web_key_part = name in _WEB_KEY_PARTS and "kty" in fields
        return _CERTAIN if is_web_key_part or (name in _KUBERNETES_DATA and fields.get("kind") == "Secret") else _NONE

    def _mask_array(self, items: list[Any] | tuple[Any, ...], level: Sensitivity, depth: int) -> list[Any]:
        masked = []
        next_level = _NONE
        for item in items:
            masked.append(self.mask_value(item, max(level, next_level) if next_level else level, depth))
            # A pair such as ["Authorization", "…"], or a command's ["--password", "…"].
            is_name = isinstance(item, str) and (len(items) == 2 or item.startswith("--")) and " " not in item
            next_level = self._get_name_sensitivity(item) if is_name and "=" not in item else _NONE
        return masked

    def _get_name_sensitivity(self, name: Any) -> Sensitivity:
        return get_sensitivity(name) if self._by_name and isinstance(name, str) else _NONE

    def _mask_secret(self, value: str | float) -> str:
        self.named_values.append(value)
        self.candidates.append(str(value))
        return self._record_change(MASK)

    def _record_change(self, replacement: str) -> str:
        self.changed = True
        return replacement


class _NamedValueCollector(DataMasker):
    """Discards each copied container immediately, so its memory does not grow with the value."""

    __slots__ = ()

    def _mask_object(self, fields: dict[Any, Any], level: Sensitivity, depth: int) -> Any:
        super()._mask_object(fields, level, depth)

    def _mask_array(self, items: list[Any] | tuple[Any, ...], level: Sensitivity, depth: int) -> Any:
        super()._mask_array(items, level, depth)


def find_named_secrets(value: Any) -> list[str]:
    """Returns the distinct values under sensitive names in JSON data."""
    collector = _NamedValueCollector(Scanner(), by_name=True)
    collector.mask_value(value)
    return list({str(secret): None for secret in collector.named_values})
