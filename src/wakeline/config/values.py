"""The types of config values, and their validators."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationInfo,
)

from wakeline.core.limits import MIB
from wakeline.core.time import parse_duration


class ConfigTable(BaseModel):
    """The base of every config table: immutable, and an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def is_member(user: str, members: tuple[str, ...]) -> bool:
    return user in members or "*" in members


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Resolves a relative `path` against the config file's directory, not the working directory."""
    try:
        return (Path(info.context or ".") / path.expanduser()).resolve()
    except RuntimeError as error:
        raise ValueError(f"cannot be resolved ({error}); write the full path") from None


def _validate_http_url(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError("must begin with http:// or https://")
    with suppress(ValueError):
        if (address := urlsplit(url)).hostname and address.port != 0 and url.isprintable():
            return url
    raise ValueError('must name a host, with or without a port, such as "http://127.0.0.1:8080/v1"')


def _validate_s3_url(url: str) -> str:
    if not re.fullmatch(r"s3://[A-Za-z0-9][\w.-]*(/[\w=-][\w.=-]*)*/?", url, re.ASCII):
        raise ValueError('must be "s3://bucket" or "s3://bucket/prefix", in letters, digits and . _ = -')
    return url.rstrip("/")


def _validate_allowed_host(entry: str) -> str:
    address = urlsplit(f"//{entry}")
    with suppress(ValueError):
        if address.netloc == entry and address.hostname and address.port != 0 and not set(entry) & set("@* "):
            return entry
    raise ValueError('must be a host, with or without a port, such as "10.0.0.5:8080", "crm.internal" or "[::1]:80"')


def _validate_host_and_port(entry: str) -> str:
    address = urlsplit(f"//{entry}")
    with suppress(ValueError):
        if address.netloc == entry and address.hostname and address.port:
            return entry
    raise ValueError('must be a host and a port, such as "127.0.0.1:7233"')


_API_KEY_PATTERN = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{24}")


def _validate_variable_name(name: str) -> str:
    # The message omits `name`, because the usual mistake is to paste the secret itself.
    if not (name.isascii() and name.isidentifier()) or _API_KEY_PATTERN.search(name):
        raise ValueError("must be the name of an environment variable, not its value")
    return name


def _parse_size(value: object) -> int:
    with suppress(ValueError, OverflowError):
        if MIB <= (size := int(TypeAdapter(ByteSize).validate_python(value))) < 2**63:
            return size
    raise ValueError('must be a size of at least 1MiB, such as "512MiB" or "4GiB"')


Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Duration = Annotated[int, BeforeValidator(parse_duration)]
SizeInBytes = Annotated[int, BeforeValidator(_parse_size)]
ConfigPath = Annotated[Path, AfterValidator(_resolve_path)]
Url = Annotated[str, AfterValidator(_validate_http_url)]
EnvVarName = Annotated[str, AfterValidator(_validate_variable_name)]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
HeaderValue = Annotated[str, Field(pattern=r"^[!-~]([ -~]*[!-~])?$")]
S3Url = Annotated[str, AfterValidator(_validate_s3_url)]
AllowedHost = Annotated[str, AfterValidator(_validate_allowed_host)]
HostAndPort = Annotated[str, AfterValidator(_validate_host_and_port)]
