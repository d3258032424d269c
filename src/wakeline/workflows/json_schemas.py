"""Validates with the JSON Schemas that users write for inputs and answers, without network access or unbounded time."""

import functools
import time
from collections.abc import Iterator
from contextvars import ContextVar
from fractions import Fraction
from itertools import islice
from typing import Any

import msgspec
import re2
from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from wakeline.workflows.hints import describe_unknown_name

Schema = dict[str, Any]

_REFERENCE_TIMEOUT_SECONDS = 10
_KEYWORDS = sorted(
    {*Draft202012Validator.VALIDATORS} - {"patternProperties", "$dynamicRef"}
    | {"$comment", "$defs", "definitions", "title", "description", "default", "examples", "then", "else"}
    | {"deprecated", "readOnly", "writeOnly", "minContains", "maxContains", "contentEncoding", "contentMediaType"}
)
_RE2_OPTIONS = re2.Options()
_RE2_OPTIONS.log_errors = False
_deadline: ContextVar[float] = ContextVar("deadline")


def _validate_pattern(validator: Any, pattern: str, value: Any, schema: Schema) -> Iterator[ValidationError]:
    if isinstance(value, str) and not re2.search(pattern, value, _RE2_OPTIONS):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _validate_unique_items(validator: Any, is_enabled: bool, value: Any, schema: Schema) -> Iterator[ValidationError]:
    """Runs in linear time. The library's validator compares each pair of objects."""
    items = value if is_enabled and isinstance(value, list) else []
    if len({msgspec.json.encode(item, order="sorted") for item in items}) < len(items):
        yield ValidationError("it holds the same item twice")


def _validate_multiple_of(validator: Any, step: float, value: Any, schema: Schema) -> Iterator[ValidationError]:
    """Divides in decimal, as the numbers were written. In binary, 19.99 is not a multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _validate_reference(validator: Any, target: str, value: Any, schema: Schema) -> Iterator[ValidationError]:
    if time.monotonic() > _deadline.get():
        raise TimeoutError
    yield from Draft202012Validator.VALIDATORS["$ref"](validator, target, value, schema)


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "pattern": _validate_pattern,
        "uniqueItems": _validate_unique_items,
        "multipleOf": _validate_multiple_of,
        "$ref": _validate_reference,
    },
)


def validate_schema(schema: Schema) -> Schema:
    """Returns `schema` without `$schema` and `$id`. Raises `ValueError` if it is invalid or unsupported."""
    # Naming a dialect would select the library's validator instead of `_Validator`.
    schema = {key: value for key, value in schema.items() if key not in ("$schema", "$id")}
    _validate_encoded_schema(msgspec.json.encode(schema))
    return schema


@functools.lru_cache(maxsize=64)
def _validate_encoded_schema(encoded: bytes) -> None:
    schema = msgspec.json.decode(encoded)
    if error := best_match(Draft202012Validator(Draft202012Validator.META_SCHEMA).iter_errors(schema)):
        raise ValueError(f"not a JSON Schema: {_describe_error(error)}")
    subschemas = [schema]
    for subschema in subschemas:
        subschemas += [child for child in DRAFT202012.subresources_of(subschema) if isinstance(child, dict)]
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))
    subschema_ids = set(map(id, subschemas))
    for subschema in subschemas:
        for keyword in subschema:
            if keyword not in _KEYWORDS and not keyword.startswith("x-"):
                raise ValueError(describe_unknown_name("or unsupported schema keyword", keyword, _KEYWORDS))
        pattern, reference = subschema.get("pattern", ""), subschema.get("$ref")
        try:
            re2.compile(pattern, _RE2_OPTIONS)
            if reference is not None and id(resolver.lookup(reference).contents) not in subschema_ids:
                raise Unresolvable(reference)
        except re2.error:
            raise ValueError(f"the pattern {pattern!r} is not a regular expression in RE2's syntax") from None
        except (Unresolvable, ValueError, TypeError):
            raise ValueError(f'$ref {reference!r} must point into this schema, as "#/$defs/NAME" does') from None


def find_violation(schema: Schema, value: Any) -> str | None:
    """Returns a description of how `value` violates `schema`, or None if it is valid."""
    _deadline.set(time.monotonic() + _REFERENCE_TIMEOUT_SECONDS)
    try:
        error = best_match(islice(_Validator(schema, registry=Registry()).iter_errors(value), 1))
    except (RecursionError, TimeoutError):
        return "the schema's $refs recurse infinitely"
    return _describe_error(error) if error else None


def _describe_error(error: ValidationError) -> str:
    cause = error.message
    if len(cause) > 300:
        # The message quotes the value, and the redactor would not recognize a truncated secret.
        cause = f"a long value breaks {error.validator or 'the schema'}: {error.validator_value!r:.200}"
    return f"at {error.json_path.removeprefix('$').removeprefix('.')}, {cause}" if error.absolute_path else cause
