import pytest

from wakeline.bootstrap import ProcessResources, Services
from wakeline.config import Config
from wakeline.core.notifications import NotificationBus
from wakeline.redaction.redactor import Redactor
from wakeline.storage.store import open_store


@pytest.fixture(params=["sqlite", "postgres"])
def store_url(request):
    return request.getfixturevalue("postgres").create_database() if request.param == "postgres" else None


@pytest.fixture
def config(store_url):
    return Config.model_validate({"profiles": {"test": {"model": "demo:scripted"}}, "store": {"url": store_url}})


@pytest.fixture
def bus():
    return NotificationBus()


@pytest.fixture
async def store(config, bus, tmp_path):
    async with open_store(tmp_path, config, on_commit=bus.publish) as store:
        yield store


@pytest.fixture
def db(store):
    return store.db


@pytest.fixture
def resources(config, store, bus):
    return ProcessResources(config, store, bus, Redactor([]), ())


@pytest.fixture
def services(resources):
    """The services of a server, with no background task running."""
    return Services(resources)
