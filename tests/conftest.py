import contextlib
import functools
import os

import pytest
from hypothesis.internal.conjecture import providers

from cluster.nodes import Services
from cluster.services import S3, Postgres, Temporal, prepare_service
from tests.support.cluster import Cluster
from tests.support.model import ScriptedModel
from tests.support.server import Server, format_profile, format_table


def pytest_addoption(parser):
    parser.addoption("--cluster", action="store_true", help="run against two servers and two workers, not one server")
    parser.addoption("--soak-turns", type=int, default=200, help="the soak's turn count; one kill per 100 turns")
    parser.addoption("--soak-seed", type=int, default=1, help="seeds the soak's work and faults")
    parser.addoption("--soak-postgres", action="store_true", help="soak PostgreSQL, not SQLite")


def pytest_configure(config):
    config.addinivalue_line("markers", "standalone: needs a standalone server, so --cluster deselects it")
    config.addinivalue_line("markers", "own_server: starts its own server or cluster; set automatically")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "serve" in item.fixturenames:
            item.add_marker("own_server")
    if config.getoption("cluster"):
        items[:] = filter(_supports_cluster, items)


def _supports_cluster(item):
    on_sqlite = hasattr(item, "callspec") and item.callspec.params.get("database") == "sqlite"
    return "create_server" in item.fixturenames and not on_sqlite and not item.get_closest_marker("standalone")


@pytest.fixture(scope="session", autouse=True)
def deterministic_examples():
    """Stops Hypothesis from using the literals of loaded modules, which would make examples depend on test order.

    Hypothesis has no public setting for this.
    """
    with pytest.MonkeyPatch.context() as patch:
        if "FUZZ" not in os.environ:
            patch.setattr(providers, "_get_local_constants", providers.Constants)
        yield


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def model():
    """The scripted model. All tests share it, so each must script a prompt from `make_unique_text`."""
    with ScriptedModel() as scripted:
        yield scripted


@pytest.fixture(scope="session")
def postgres():
    with prepare_service(Postgres) as service:
        yield service.start()


@pytest.fixture(scope="session")
def temporal():
    with prepare_service(Temporal) as service:
        yield service.start()


@pytest.fixture(scope="session")
def s3():
    """Replaces this process's AWS variables with the service's, because tests also open stores in it."""
    with prepare_service(S3) as service, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in service.credentials_env.items():
            patch.setenv(name, value)
        yield service.start()


@pytest.fixture(scope="session")
def services(postgres, temporal, s3):
    return Services(postgres, temporal, s3)


@pytest.fixture(scope="session")
def create_server(request):
    """A factory with the signature of `Server`. With --cluster it creates a `Cluster`."""
    if request.config.getoption("cluster"):
        return functools.partial(Cluster, services=request.getfixturevalue("services"))
    return Server


@pytest.fixture(scope="session")
def server(model, create_server, tmp_path_factory):
    """Shared by the tests that neither stop it nor need another config, because a start takes seconds."""
    directory = tmp_path_factory.mktemp("server")
    (project := directory / "project").mkdir()
    config = [
        format_profile("test", model, max_retries=1),
        format_profile("always_ask", model, approval="always"),
        format_profile("never_ask", model, approval="never"),
        format_profile("strict", model, redaction="strict"),
        format_profile("replaying", model, replay_turns=2),
        format_profile("short_timeout", model, approval="always", timeout="3s"),
        format_profile("short_approval", model, approval="always", approval_timeout="200ms"),
        format_profile("two_permits", model, max_concurrent=2),
        format_profile("two_iterations", model, max_iterations=2),
        format_profile("private", model, members=["nobody"]),
        format_table("workspaces.project", path=project, concurrent=True, members=["*"]),
        format_table("workspaces.open", sandbox="none"),
        format_table(
            "workspaces.no_approval",
            path=project,
            concurrent=True,
            members=["*"],
            approval="never",
            secrets=["SCRIPTED_KEY"],
        ),
    ]
    with contextlib.closing(create_server(directory, "".join(config), arguments=["--demo"])) as shared:
        yield shared.start()


@pytest.fixture
def ana(server):
    return server.ana


@pytest.fixture
def serve(create_server, tmp_path_factory):
    """Returns a function that starts a server for this test only."""
    with contextlib.ExitStack() as servers:

        def start(*tables, **options):
            instance = create_server(tmp_path_factory.mktemp("server"), "".join(tables), **options)
            return servers.enter_context(contextlib.closing(instance)).start()

        yield start
