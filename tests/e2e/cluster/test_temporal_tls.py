import asyncio

import pytest

from wakeline.config import TemporalConfig
from wakeline.core.errors import UnavailableError
from wakeline.runtime.dispatch.temporal.dispatcher import TemporalDispatcher

TLS_HANDSHAKE, HTTP2_PREFACE = b"\x16\x03", b"PR"


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"api_key_env": "TEMPORAL_KEY"}, TLS_HANDSHAKE),
        ({"api_key_env": "TEMPORAL_KEY", "tls": False}, HTTP2_PREFACE),
        ({}, HTTP2_PREFACE),
    ],
)
async def test_api_key_enables_tls(settings, expected, monkeypatch):
    monkeypatch.setenv("TEMPORAL_KEY", "dummy-key")
    first_bytes = []

    async def read_first_bytes(reader, writer):
        first_bytes.append(await reader.readexactly(2))
        writer.close()

    async with await asyncio.start_server(read_first_bytes, "127.0.0.1") as listener:
        address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        with pytest.raises(UnavailableError):
            await TemporalDispatcher(TemporalConfig(address=address, **settings)).get_client()
    assert set(first_bytes) == {expected}
