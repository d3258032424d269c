"""PostgreSQL, Temporal and S3 on loopback. Each has its own directory, so its data survives a restart."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import psycopg
from obstore.exceptions import BaseError
from obstore.store import S3Store

from cluster.process import Process, reserve_port

ServiceT = TypeVar("ServiceT", "Postgres", "Temporal", "S3")

_SERVICES_BIN = Path(__file__).parent.parent / ".services" / "bin"
_ACCESS_KEY, _SECRET_KEY = "dummy-access-key", "dummy-s3-secret-7c41e9b2"


def _find_program(name: str) -> str:
    # Debian keeps PostgreSQL's programs off the PATH.
    debian_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name))
    program = shutil.which(name, path=os.pathsep.join(map(str, [_SERVICES_BIN, *debian_paths, *os.get_exec_path()])))
    if program is None:
        raise RuntimeError(f"{name} is not installed; scripts/cluster and scripts/test install it.")
    return program


def _build_clean_environment(home: Path) -> dict[str, str]:
    return {"HOME": str(home), "PATH": os.defpath}


class Postgres(Process):
    """A PostgreSQL server with trust authentication."""

    ready_message = "ready to accept connections"
    # A fast shutdown, which does not wait for clients to disconnect.
    stop_signal = signal.SIGINT
    # PostgreSQL does not run as root.
    user = "nobody" if os.geteuid() == 0 else None

    def __init__(self, directory: Path, *, durable: bool) -> None:
        self.port = reserve_port()
        self._database_numbers = itertools.count()
        settings = ["--listen_addresses=127.0.0.1", "--unix_socket_directories=", "--max_connections=400"]
        command = [_find_program("postgres"), "-D", "data", f"--port={self.port}", f"--fsync={durable}", *settings]
        super().__init__("postgres", directory, command, _build_clean_environment(directory))
        if self.user:
            shutil.chown(directory, self.user)
        options = ["--username=wakeline", "--auth=trust", "--encoding=UTF8", "--locale=C.UTF-8", "--no-sync"]
        initdb = [_find_program("initdb"), "data", *options]
        subprocess.check_output(initdb, user=self.user, cwd=directory, env=self.env)

    def create_database(self) -> str:
        """Creates an empty database and returns its URL."""
        name = f"wakeline{next(self._database_numbers)}"
        with psycopg.connect(self._format_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}".encode())
        return self._format_url(name)

    def _format_url(self, database: str) -> str:
        return f"postgresql://wakeline@127.0.0.1:{self.port}/{database}"


class Temporal(Process):
    """Temporal's development server, on SQLite."""

    ready_message = "Temporal Metrics:"
    # A graceful stop waits for every worker's long poll to end.
    stop_signal = signal.SIGKILL

    def __init__(self, directory: Path, *, durable: bool) -> None:
        port = reserve_port()
        self.address = f"127.0.0.1:{port}"
        command = [
            *(_find_program("temporal"), "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}"),
            "--db-filename=temporal.db",
            "--sqlite-pragma=journal_mode=WAL",
            f"--sqlite-pragma=synchronous={'FULL' if durable else 'OFF'}",
            "--dynamic-config-value=frontend.enableServerVersionCheck=false",
        ]
        env = _build_clean_environment(directory) | {"TEMPORAL_VERSION_CHECK_DISABLED": "1"}
        super().__init__("temporal", directory, command, env)


class S3(Process):
    """SeaweedFS. It never syncs to disk, regardless of `durable`."""

    # A graceful stop takes ten seconds.
    stop_signal = signal.SIGKILL
    bucket = "wakeline"

    def __init__(self, directory: Path, *, durable: bool) -> None:
        listeners = itertools.product(["s3", "filer", "volume", "master"], ["port", "port.grpc"])
        self._ports = {f"{component}.{kind}": reserve_port() for component, kind in listeners}
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.credentials_env = {"AWS_ACCESS_KEY_ID": _ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": _SECRET_KEY}
        command = [
            *(_find_program("weed"), "server", "-s3", "-ip=127.0.0.1", "-dir=.", "-s3.port.iceberg=0"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"),
            *("-volume.max=64", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
            *(f"-{name}={port}" for name, port in self._ports.items()),
        ]
        super().__init__("s3", directory, command, _build_clean_environment(directory) | self.credentials_env)

    def get_archive_settings(self, prefix: str) -> dict[str, str]:
        """Returns the config's `[archive]` table for `prefix`."""
        return {"url": f"s3://{self.bucket}/{prefix}", "endpoint": self.endpoint}

    def create_client(self, prefix: str | None = None) -> S3Store:
        return S3Store(
            self.bucket,
            prefix=prefix,
            aws_endpoint_url_s3=self.endpoint,
            access_key_id=_ACCESS_KEY,
            secret_access_key=_SECRET_KEY,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def launch(self, **env: str) -> None:
        # With stored election state, the master waits 15 s for a new election. It rebuilds the rest from the volumes.
        shutil.rmtree(self.directory / f"m{self._ports['master.port']}", ignore_errors=True)
        super().launch(**env)

    def is_ready(self) -> bool:
        # The first write creates the bucket.
        with contextlib.suppress(BaseError):
            return bool(self.create_client().put("ready", b"yes"))
        return False


@contextlib.contextmanager
def prepare_service(kind: type[ServiceT], *, durable: bool = False) -> Iterator[ServiceT]:
    """Yields an unstarted service in a temporary directory. With `durable` it syncs to disk, as benchmarks need."""
    with tempfile.TemporaryDirectory(prefix=f"wakeline-{kind.__name__.lower()}-") as directory:
        service = kind(Path(directory), durable=durable)
        try:
            yield service
        finally:
            service.stop()
