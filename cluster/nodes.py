"""Wakeline's server and worker processes, and the config that connects them to the services."""

import contextlib
import json
import re
import tomllib
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

from cluster.process import Process, reserve_port, start_processes
from cluster.services import S3, Postgres, Temporal, prepare_service

ConfigTables = dict[str, dict[str, str | int]]


class ServerNode(Process):
    """A `wakeline serve` process, which is ready once /healthz returns 200."""

    def __init__(
        self, name: str, directory: Path, command: Sequence[object], env: Mapping[str, str], port: int | None = None
    ) -> None:
        self.port = port or reserve_port()
        self.url = f"http://127.0.0.1:{self.port}"
        super().__init__(name, directory, [*command, "--port", self.port], env)

    def is_ready(self) -> bool:
        with contextlib.suppress(OSError), contextlib.closing(HTTPConnection("127.0.0.1", self.port, 5)) as http:
            http.request("GET", "/healthz")
            return http.getresponse().status == 200
        return False


class WorkerNode(Process):
    """A `wakeline worker` process."""

    ready_message = "is ready"


@dataclass(frozen=True)
class Services:
    """The external services of a cluster."""

    postgres: Postgres
    temporal: Temporal
    s3: S3

    def create_config_tables(self, public_url: str) -> ConfigTables:
        """Creates a database, and returns config tables with it and a unique task queue and bucket prefix."""
        name = f"wakeline-{uuid.uuid4().hex[:8]}"
        return {
            "server": {"public_url": public_url},
            "store": {"url": self.postgres.create_database()},
            "temporal": {"address": self.temporal.address, "task_queue": name},
            "archive": {**self.s3.get_archive_settings(name)},
        }


@contextlib.contextmanager
def run_services(*, durable: bool = False) -> Iterator[Services]:
    with (
        prepare_service(Postgres, durable=durable) as postgres,
        prepare_service(Temporal, durable=durable) as temporal,
        prepare_service(S3, durable=durable) as s3,
    ):
        start_processes([s3, temporal, postgres])
        yield Services(postgres, temporal, s3)


def merge_config_tables(config: str, tables: ConfigTables) -> str:
    """Returns the TOML text `config` with the settings in `tables` that it does not already have."""
    existing = tomllib.loads(config)
    for name, settings in tables.items():
        missing_keys = (key for key in settings if key not in existing.get(name, {}))
        lines = "".join(f"\n{key} = {json.dumps(settings[key])}" for key in missing_keys)
        if header := re.search(rf"^[ \t]*\[ *{name} *\].*", config, re.MULTILINE):
            config = config[: header.end()] + lines + config[header.end() :]
        else:
            config += f"\n[{name}]{lines}\n"
    return config
