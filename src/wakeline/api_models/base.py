"""Base classes and conventions: camelCase JSON, RFC 3339 UTC times, pagination and errors."""

from datetime import datetime
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, PlainSerializer, WithJsonSchema
from pydantic.alias_generators import to_camel

from wakeline.core.time import format_rfc3339

T = TypeVar("T")

UtcDateTime = Annotated[
    datetime,
    PlainSerializer(format_rfc3339, when_used="json"),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]


class ResponseModel(BaseModel):
    """The base of responses. Unknown fields are ignored, so that an older client can read a newer server."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        json_schema_serialization_defaults_required=True,
        defer_build=True,
    )


class RequestModel(BaseModel):
    """The base of request bodies. An unknown field is an error."""

    model_config = ConfigDict(alias_generator=to_camel, extra="forbid")


class Page(ResponseModel, Generic[T]):
    """One page of a list. `next_offset` is null on the last page."""

    items: list[T]
    next_offset: int | None

    @classmethod
    def from_lookahead(cls, items: list[T], offset: int, limit: int) -> Self:
        """Builds a page from a query for `limit + 1` items. The extra item shows that another page exists."""
        return cls(items=items[:limit], next_offset=offset + limit if len(items) > limit else None)


class SeqPage(ResponseModel, Generic[T]):
    """One page of a list ordered by `seq`. `next_after_seq` is null on the last page."""

    items: list[T]
    next_after_seq: int | None


class ErrorInfo(ResponseModel):
    """An error: a stable `code`, a readable `message`, and `details` that depend on the code."""

    # An HTTP error with no details omits the field.
    model_config = ConfigDict(json_schema_serialization_defaults_required=False)

    code: str
    message: str
    details: dict[str, Any] | None = None


class ErrorResponse(ResponseModel):
    """The body of an error response."""

    error: ErrorInfo
