"""Archive objects in an S3 bucket, at `<prefix>/archives/ab/cd/<ref>`."""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING

from obstore.exceptions import BaseError, GenericError
from obstore.store import S3Store

from wakeline.config import ArchiveConfig
from wakeline.core.errors import InvalidInputError
from wakeline.core.fault_injection import crash_if_requested
from wakeline.core.ids import ArchiveRef
from wakeline.storage.archives import ARCHIVES_DIRECTORY

if TYPE_CHECKING:
    from obstore.store import S3Config

_TIMEOUT_SECONDS = 3
_BACKGROUND_TIMEOUT_SECONDS = 30
_MIN_BYTES_PER_SECOND = 100_000
_PROBE_INTERVAL_SECONDS = 0.5
_PROBE_KEY = "probe"

_WORD_FORMAT = (r"[!-~]+", "must be one word, with no space or line break")
_URL_FORMAT = (
    r"https?://([\w.-]+|\[[\w:.]+\])(:\d{1,5})?(/[\w./-]*)?",
    'must be a URL, such as "http://10.0.0.5:8333"',
)
_SETTING_FORMATS = {
    **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"], _WORD_FORMAT),
    **dict.fromkeys(["AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "[archive] endpoint"], _URL_FORMAT),
}


class _CircuitBreaker:
    """After S3 has failed to respond, fails calls immediately, until a background `probe` gets a response."""

    def __init__(self, url: str, probe: Callable[[], Awaitable[object]]) -> None:
        self._url = url
        self._probe = probe
        self._probe_task: asyncio.Task[None] | None = None
        self._failure = ""

    @contextlib.asynccontextmanager
    async def guard_call(self, timeout: float) -> AsyncIterator[None]:
        """Limits the block to `timeout` seconds, and converts its errors to those of `ObjectStore`."""
        if self._is_open():
            raise ConnectionError(self._failure)
        try:
            async with asyncio.timeout(timeout):
                yield
        except (TimeoutError, GenericError) as error:
            self._failure = f"{self._url}: {_describe_error(error)}"
            if not self._is_open():
                self._probe_task = asyncio.create_task(self._probe_until_response())
            raise ConnectionError(self._failure) from None
        except Exception as error:
            # A missing bucket is a 404 too, and so may be anything at a wrong endpoint.
            error_type = FileNotFoundError if _describe_error(error) == "NoSuchKey" else ConnectionError
            raise error_type(f"{self._url}: {_describe_error(error)}") from None

    def close(self) -> None:
        if self._probe_task:
            self._probe_task.cancel()

    def _is_open(self) -> bool:
        return self._probe_task is not None and not self._probe_task.done()

    async def _probe_until_response(self) -> None:
        # An error response also closes the circuit, since it blocks no caller.
        with contextlib.suppress(Exception):
            while True:
                with contextlib.suppress(TimeoutError, GenericError):
                    await asyncio.wait_for(self._probe(), _BACKGROUND_TIMEOUT_SECONDS)
                    return
                await asyncio.sleep(_PROBE_INTERVAL_SECONDS)


class S3ObjectStore:
    """Implements `ObjectStore`. A turn waits for its archive, so timeouts are short unless `is_background` is set."""

    def __init__(self, url: str, settings: ArchiveConfig, *, is_background: bool) -> None:
        self._timeout = _BACKGROUND_TIMEOUT_SECONDS if is_background else _TIMEOUT_SECONDS
        _validate_settings({**os.environ, "[archive] endpoint": settings.endpoint})
        # Not every S3 implementation has bulk deletion. What is not set here, obstore takes from the AWS_* variables.
        config: S3Config = {"disable_bulk_delete": True}
        if settings.endpoint:
            config["aws_endpoint_url_s3"] = settings.endpoint.rstrip("/")
        if settings.region:
            config["region"] = settings.region
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        try:
            self._bucket = S3Store(
                bucket,
                prefix=prefix or None,
                config=config,
                # The circuit breakers set the timeouts, by the object's size.
                client_options={"allow_http": True, "timeout": timedelta(hours=1)},
                retry_config={"max_retries": 6 if is_background else 2},
            )
        except BaseError as error:
            raise InvalidInputError(
                "invalid_config", f"{url} cannot be used ({_describe_error(error)}). Check AWS_*."
            ) from None
        # Separate, since storage that is full can still be read.
        self._reads = _CircuitBreaker(url, lambda: self._bucket.head_async(_PROBE_KEY))
        self._writes = _CircuitBreaker(url, self._write_probe)

    async def put(self, ref: ArchiveRef, data: bytes) -> None:
        crash_if_requested("during_archive")
        async with self._writes.guard_call(self._get_transfer_timeout(len(data))):
            # The parts of an interrupted upload would stay in the bucket, unlisted.
            await self._bucket.put_async(_build_key(ref), data, use_multipart=False)

    async def get(self, ref: ArchiveRef) -> bytes:
        async with self._reads.guard_call(self._timeout):
            response = await self._bucket.get_async(_build_key(ref))
        async with self._reads.guard_call(self._get_transfer_timeout(response.meta["size"])):
            return bytes(await response.bytes_async())

    async def delete(self, ref: ArchiveRef) -> None:
        with contextlib.suppress(FileNotFoundError):
            async with self._writes.guard_call(self._timeout):
                await self._bucket.delete_async(_build_key(ref))

    async def list_names(self) -> AsyncIterator[str]:
        pages = self._bucket.list(ARCHIVES_DIRECTORY)
        while True:
            async with self._reads.guard_call(self._timeout):
                page = await anext(pages, None)
            if page is None:
                return
            for item in page:
                yield item["path"].rpartition("/")[2]

    async def check_access(self) -> None:
        """Raises `OSError` unless the bucket permits listing, writing and deleting. It touches no archive."""
        await anext(self.list_names(), None)
        async with self._writes.guard_call(self._timeout):
            await self._write_probe()

    def close(self) -> None:
        self._reads.close()
        self._writes.close()

    async def _write_probe(self) -> None:
        await self._bucket.put_async(_PROBE_KEY, b"wakeline")
        await self._bucket.delete_async(_PROBE_KEY)

    def _get_transfer_timeout(self, size: int) -> float:
        return self._timeout + size / _MIN_BYTES_PER_SECOND


def _validate_settings(settings: Mapping[str, str | None]) -> None:
    """Raises `InvalidInputError` for a malformed value, which obstore accepts and then panics on."""
    for name, (pattern, requirement) in _SETTING_FORMATS.items():
        if (value := settings.get(name)) is not None and not re.fullmatch(pattern, value, re.ASCII):
            raise InvalidInputError("invalid_config", f"{name} {requirement}.")


def _build_key(ref: ArchiveRef) -> str:
    return f"{ARCHIVES_DIRECTORY}/{ref.key}"


def _describe_error(error: Exception) -> str:
    """Returns S3's error code if there is one. The full response may quote the request, with its session token."""
    if isinstance(error, TimeoutError):
        return "request timed out"
    code = re.search(r"<Code>(\w+)</Code>", str(error))
    return code[1] if code else re.split(r"[\n<]", str(error))[0]
