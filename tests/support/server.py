"""Runs `wakeline serve` in a subprocess with a clean environment."""

import asyncio
import concurrent.futures
import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import time
import uuid
from functools import partial

import httpx2
import psutil
import psycopg
import pytest
import zstandard
from obstore.exceptions import GenericError

from cluster.nodes import merge_config_tables
from cluster.process import reserve_port
from wakeline.client import ApiError, Client
from wakeline.config import load_config
from wakeline.storage import users
from wakeline.storage.events import decompress_body
from wakeline.storage.store import open_store

WAKELINE = [sys.executable, "-m", "wakeline"]
PROVIDER_KEY = "dummy-provider-key-5f1c9a7e"
# Set by scripts/coverage, and passed on so that subprocesses are measured.
COVERAGE_ENV = {name: value for name, value in os.environ.items() if name.startswith("COVERAGE_")}


def _try_download(bucket, path):
    """Returns the object, or None. Just after a restart, SeaweedFS lists objects that it cannot read yet."""
    with contextlib.suppress(GenericError):
        return bytes(bucket.get(path).bytes())
    return None


def wait_until(predicate, timeout_seconds=30):
    """Polls `predicate` and returns its first truthy value. Fails after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        time.sleep(0.02)
    return result


def make_unique_text(prefix="prompt"):
    """Returns text that no other test's model script matches."""
    return f"{prefix}-{uuid.uuid4().hex[:10]}"


def get_api_error(action, *arguments):
    """Calls `action`, which must raise `ApiError`, and returns the error's status and code."""
    with pytest.raises(ApiError) as raised:
        action(*arguments)
    return raised.value.status, raised.value.code


def find_processes_named(name):
    """Returns the running processes whose argv[0] is `name`, as set by `exec -a`."""
    return [process for process in psutil.process_iter(["cmdline"]) if (process.info["cmdline"] or [""])[0] == name]


def format_profile(name, model, protocol="openai-chat", **settings):
    """Returns the TOML table of a profile that uses the scripted model."""
    settings = {
        "model": f"{protocol}:scripted",
        "base_url": model.base_url(protocol),
        "api_key_env": "SCRIPTED_KEY",
        **settings,
    }
    return format_table(f"profiles.{name}", **settings)


def format_table(name, **settings):
    return f"[{name}]\n" + "".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in settings.items())


class User(Client):
    """The typed client, with `http` for raw requests and shortcuts for tests."""

    def __init__(self, url, name, key):
        super().__init__(url, key)
        self.name = name
        self.key = key
        self.http = httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=90)

    def close(self):
        self.http.close()
        super().close()

    def start(self, message, session="test", **options):
        """Sends a turn, in a new session if `session` names a profile. Returns its traceId."""
        session = self.create_session(session, **options) if isinstance(session, str) else session
        return self.send(session, message).trace_id

    def run_turn(self, message, session="test", **options):
        return self.wait(self.start(message, session, **options))

    def get_tool_rows(self, id):
        return [row for row in self.trace(id).rows if row.kind == "tool"]

    def wait_for_approvals(self, id, count=1):
        return wait_until(lambda: len(approvals := self.execution(id).approvals) >= count and approvals)


class Server:
    """A standalone server with its own directory. It has the users `admin` and `ana`, unless `empty` is set."""

    def __init__(
        self, directory, config, *, store_url=None, s3=None, env=None, arguments=(), program=WAKELINE, empty=False
    ):
        self.directory = directory
        self.data_dir = directory / "data"
        self.config_file = directory / "wakeline.toml"
        self.store_url = store_url
        self.s3 = s3
        self.prefix = make_unique_text("wakeline")
        self.port = reserve_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(directory), "SCRIPTED_KEY": PROVIDER_KEY, **(env or {})}
        self.env |= COVERAGE_ENV | (s3.credentials_env if s3 else {})
        self.store_options = ["--data-dir", str(self.data_dir), "--config", str(self.config_file)]
        self.process = None
        self._arguments = arguments
        self._program = program
        self._users = {}
        self.configure(config)
        if not empty:
            self.admin = self.get_user("admin", admin=True)
            self.ana = self.get_user("ana")

    def configure(self, config):
        """Writes the config file, which takes effect at the next start."""
        self.config_file.write_text(merge_config_tables(config, self._build_config_tables()))

    def start(self, **env):
        with (self.directory / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                [*self._program, "serve", *self.store_options, "--port", str(self.port), *self._arguments],
                env=self.env | env,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        wait_until(self._is_healthy, 60)
        return self

    def stop(self):
        if self.process:
            self.process.terminate()
            return self.process.wait(30)
        return 0

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self, **env):
        """Kills the server with SIGKILL, and starts it again."""
        self.kill()
        return self.start(**env)

    def close(self):
        for user in self._users.values():
            user.close()
        if COVERAGE_ENV:
            # A process writes its coverage data only on a graceful exit.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.stop()
        self.kill()

    @property
    def log(self):
        return (self.directory / "server.log").read_text()

    def get_user(self, name, *, admin=False, key=None):
        """Returns a client for `name`. The user is added to the store, unless `key` is an existing user's."""
        if name not in self._users:
            key = key or self.run_on_store(lambda store: store.db.write(users.add_user, name, admin=admin))
            self._users[name] = self._create_client(name, key)
        return self._users[name]

    def get_directory(self, id):
        """Returns the directory of the session or workflow execution `id`."""
        return self.data_dir / "folders" / id

    def run_on_store(self, operation):
        async def run():
            async with open_store(self.data_dir, load_config(self.config_file)) as store:
                return await operation(store)

        # Use another thread, because the test's thread may be running an event loop.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, run()).result()

    def run_sql(self, statement):
        """Runs `statement` directly on the database, bypassing the server, and returns its rows."""
        connect = psycopg.connect if self.store_url else sqlite3.connect
        with contextlib.closing(connect(self.store_url or self.data_dir / "wakeline.db")) as connection:
            cursor = connection.execute(statement)
            rows = cursor.fetchall() if cursor.description else []
            connection.commit()
            return rows

    def get_cli_env(self, user=None):
        return self.env | {"WAKELINE_URL": self.url, "WAKELINE_API_KEY": (user or self.ana).key}

    def run_cli(self, *arguments, user=None, input="", status=0):
        process = subprocess.run(
            [*self._program, *map(str, arguments)],
            env=self.get_cli_env(user),
            cwd=self.directory,
            input=input,
            capture_output=True,
            text=True,
            check=False,
        )
        assert process.returncode == status, process.stdout + process.stderr
        return process

    def read_stored_bytes(self):
        """Returns every byte of the data dir and the log, plus all events and archives decompressed."""
        chunks = [self.log.encode(), *(decompress_body(body) for (body,) in self.run_sql("SELECT body FROM events"))]
        for path in filter(lambda path: path.is_file(), self.data_dir.rglob("*")):
            with contextlib.suppress(FileNotFoundError):
                chunks.append(data := path.read_bytes())
                if data.startswith(zstandard.FRAME_HEADER):
                    chunks.append(zstandard.decompress(data))
        if self.s3:
            bucket = self.s3.create_client(f"{self.prefix}/archives")
            for item in bucket.list().collect():
                with contextlib.suppress(FileNotFoundError):
                    chunks.append(zstandard.decompress(wait_until(partial(_try_download, bucket, item["path"]))))
        return b"\0".join(chunks)

    def _build_config_tables(self):
        store = {"store": {"url": self.store_url}} if self.store_url else {}
        return store | ({"archive": self.s3.get_archive_settings(self.prefix)} if self.s3 else {})

    def _create_client(self, name, key):
        return User(self.url, name, key)

    def _is_healthy(self):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(httpx2.TransportError):
            return self.admin.http.get("/healthz").status_code == 200
