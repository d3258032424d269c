import contextlib

import pytest

from tests.support.server import Server, format_profile


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def target(request, model, tmp_path_factory):
    """A server on each database. It knows no host but the scripted model, and its commands would be sandboxed."""
    store_url = request.getfixturevalue("postgres").create_database() if request.param == "postgres" else None
    config = format_profile("test", model) + format_profile("always_ask", model, approval="always")
    with contextlib.closing(Server(tmp_path_factory.mktemp("fuzzed"), config, store_url=store_url)) as server:
        yield server.start()
        assert "Traceback" not in server.log
