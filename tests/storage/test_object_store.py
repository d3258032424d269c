import asyncio
import contextlib
import os
import sys

import pytest

from tests.support.server import make_unique_text
from wakeline.config import Config
from wakeline.core.errors import InvalidInputError
from wakeline.core.ids import ArchiveRef
from wakeline.storage.archives import map_concurrently
from wakeline.storage.store import open_object_store

pytestmark = pytest.mark.anyio


def open_objects(data_dir, **archive):
    return contextlib.closing(open_object_store(data_dir, Config.model_validate({"archive": archive})))


async def list_names(objects):
    return sorted([name async for name in objects.list_names()])


@pytest.fixture(params=["disk", "s3"])
async def objects(request, tmp_path):
    settings = request.getfixturevalue("s3").get_archive_settings(make_unique_text()) if request.param == "s3" else {}
    with open_objects(tmp_path, **settings) as objects:
        yield objects


async def test_put_replace_list_and_delete(objects):
    ref, other, large = ArchiveRef.generate(), ArchiveRef.generate(), os.urandom(6_000_000)
    assert await list_names(objects) == []
    with pytest.raises(FileNotFoundError):
        await objects.get(ref)

    await objects.put(ref, b"first")
    await objects.put(ref, large)
    await objects.put(other, b"")
    assert (await objects.get(ref) == large, await objects.get(other)) == (True, b"")
    assert await list_names(objects) == sorted([ref.hex, other.hex])

    await objects.delete(ref)
    await objects.delete(ref)
    assert await list_names(objects) == [other.hex]
    with pytest.raises(FileNotFoundError):
        await objects.get(ref)


async def test_concurrent_writes_are_all_listed(objects):
    refs = [ArchiveRef.generate() for _ in range(120)]
    await map_concurrently(lambda ref: objects.put(ref, ref.hex.encode()), refs)
    assert await list_names(objects) == sorted(ref.hex for ref in refs)


async def test_map_concurrently_stops_and_drains_after_failure():
    started, ended = [], []

    async def process_item(number):
        started.append(number)
        await asyncio.sleep(0 if number == 3 else 0.01)
        ended.append(number)
        if number == 3:
            raise OSError("three")

    with pytest.raises(OSError, match="three"):
        await map_concurrently(process_item, range(1000))
    assert sorted(ended) == started == list(range(16))


async def test_prefix_holds_only_its_documented_keys(s3, tmp_path):
    prefix, ref = f"{make_unique_text()}/team", ArchiveRef("abcd" + "0" * 28)
    with (
        open_objects(tmp_path, **s3.get_archive_settings(f"{prefix}/")) as objects,
        open_objects(tmp_path, **s3.get_archive_settings(f"{prefix}2")) as other,
    ):
        await objects.put(ref, b"data")
        await objects.check_access()
        assert await list_names(other) == []
    assert [item["path"] for item in await s3.create_client(prefix).list().collect_async()] == [f"archives/ab/cd/{ref}"]


async def test_config_endpoint_overrides_environment(s3, tmp_path, monkeypatch):
    settings, ref = s3.get_archive_settings(make_unique_text()), ArchiveRef.generate()
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    with open_objects(tmp_path, url=settings["url"]) as objects:
        await objects.put(ref, b"data")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{s3.endpoint}/elsewhere")
    with open_objects(tmp_path, **settings) as objects:
        assert await objects.get(ref) == b"data"


async def test_missing_bucket_and_wrong_key_raise_connection_error(s3, tmp_path, monkeypatch):
    with open_objects(tmp_path, url="s3://absent", endpoint=s3.endpoint) as objects:
        for request in (
            objects.get(ArchiveRef.generate()),
            objects.delete(ArchiveRef.generate()),
            objects.check_access(),
        ):
            with pytest.raises(ConnectionError, match=r"^s3://absent: NoSuchBucket$"):
                await request
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-wrong-key")
    with (
        open_objects(tmp_path, **s3.get_archive_settings("any")) as objects,
        pytest.raises(ConnectionError, match=r"SignatureDoesNotMatch$"),
    ):
        await objects.get(ArchiveRef.generate())


async def test_calls_fail_fast_until_s3_recovers(s3, tmp_path):
    ref = ArchiveRef.generate()
    with open_objects(tmp_path, **s3.get_archive_settings(make_unique_text())) as objects:
        s3.freeze()
        try:
            failures = await asyncio.gather(objects.put(ref, b"data"), objects.get(ref), return_exceptions=True)
            assert [str(failure).endswith("request timed out") for failure in failures] == [True, True]
            for call in (objects.put(ref, b"data"), objects.get(ref), objects.delete(ref)):
                with pytest.raises(ConnectionError):
                    # The coroutine fails before its first suspension.
                    call.send(None)
        finally:
            s3.thaw()
        while await asyncio.gather(objects.check_access(), return_exceptions=True) != [None]:
            await asyncio.sleep(0.02)
        await objects.put(ref, b"data")
        assert await objects.get(ref) == b"data"


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:8333"),
        ("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:port"),
        ("AWS_ACCESS_KEY_ID", "dummy\n"),
        ("AWS_SESSION_TOKEN", "dummy\n"),
        ("AWS_REGION", "eu west"),
    ],
)
def test_malformed_variable_is_rejected_by_name(s3, tmp_path, monkeypatch, variable, value):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    monkeypatch.setenv(variable, value)
    with pytest.raises(InvalidInputError, match=f"{variable} must be"):
        open_objects(tmp_path, url="s3://bucket")


def test_missing_extra_is_reported(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wakeline.storage.s3", None)
    with pytest.raises(InvalidInputError, match="its `s3` extra"):
        open_objects(tmp_path, url="s3://bucket")
