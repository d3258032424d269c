"""Runs the clients, and injects each fault at a turn count that the seed determines."""

import contextlib
import random
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.e2e.soak.clients import SoakClient
from tests.e2e.soak.disk import PIPED, DiskFullInjector
from tests.e2e.soak.work import Script, create_workspace
from tests.support.model import ScriptedModel
from tests.support.server import Server, format_profile, format_table, wait_until

USERS = ("ana", "ben", "cho", "dev")
CLIENTS_PER_USER = 3
# A kill resets memory usage, so this final share of the turns has no kills.
KILL_FREE_SHARE = 0.4
_MEMORY_SAMPLES = 40


@contextlib.contextmanager
def start_soak(directory, seed, store_url=None):
    create_workspace(directory / "work")
    with ScriptedModel(Script()) as model:
        # Do not retain requests.
        model.requests = deque(maxlen=0)
        config = [
            format_profile("test", model, approval="never", max_retries=1, replay_turns=1),
            format_profile("always_ask", model, approval="always", max_retries=1),
            format_table(
                "workspaces.default", path=directory / "work", concurrent=True, members=["*"], approval="never"
            ),
            format_table("archive", sweep_every="5s"),
            format_table("otlp", quiet="500ms"),
        ]
        with contextlib.closing(Server(directory, "".join(config), store_url=store_url, program=PIPED)) as server:
            soak = Soak(server, seed)
            server.start()
            yield soak


class Soak:
    def __init__(self, server, seed):
        self.server = server
        self.seed = seed
        self.faults = Counter()
        # (turns so far, resident bytes), since the last kill.
        self.memory = []
        self._random = random.Random(seed)
        self._disk = DiskFullInjector(server)
        self._stopping = threading.Event()
        self._clients = [
            SoakClient(
                number, server.get_user(USERS[number % len(USERS)]), f"t{number // len(USERS)}", seed, self._stopping
            )
            for number in range(len(USERS) * CLIENTS_PER_USER)
        ]

    @property
    def jobs(self):
        return [job for client in self._clients for job in client.jobs]

    @property
    def traces(self):
        return [trace for client in self._clients for trace in client.traces]

    @property
    def turns(self):
        return sum(client.turns for client in self._clients)

    @property
    def resends(self):
        return sum(client.resends for client in self._clients)

    def run(self, turns, kills, full_disks):
        last_kill_turn = round(turns * (1 - KILL_FREE_SHARE))
        schedule = [
            *((self._random.randrange(last_kill_turn), self._kill) for _ in range(kills)),
            *((self._random.randrange(turns), self._fill_disk) for _ in range(full_disks)),
            *(
                (last_kill_turn + (turns - last_kill_turn) * (index + 1) // _MEMORY_SAMPLES, self._read_memory)
                for index in range(_MEMORY_SAMPLES)
            ),
        ]
        pool = ThreadPoolExecutor(len(self._clients))
        futures = [pool.submit(client.run) for client in self._clients]
        try:
            for due, action in sorted(schedule, key=lambda item: item[0]):
                self._wait_for_turns(due, futures)
                action()
        finally:
            self._stopping.set()
            pool.shutdown(wait=False)
        for future in futures:
            future.result()

    def _wait_for_turns(self, turns, futures):
        """Waits for the turn count. It needs no timeout, because each client has one."""
        while self.turns < turns:
            assert self.server.process.poll() is None, "the server exited unexpectedly"
            for future in futures:
                if future.done():
                    future.result()
            time.sleep(0.01)

    def _kill(self):
        self._sleep_randomly(0.1)
        if self._random.random() < 0.1:
            self._fill_disk(then=self.server.kill)
        self.server.restart()
        self.faults["kills"] += 1
        print(f"Kill {self.faults['kills']} at turn {self.turns}", flush=True)

    def _fill_disk(self, then=lambda: None):
        # First, a write may be torn part of the way into the database's log.
        self._disk.limit_size(self._random.randrange(4 * 2**20))
        self._sleep_randomly(0.3)
        self._disk.limit_size(0)
        wait_until(self._is_rejecting_writes)
        self._sleep_randomly(1)
        then()
        self._disk.free()
        self.faults["full disks"] += 1

    def _is_rejecting_writes(self):
        response = self.server.ana.http.post("/v1/agent/sessions", json={"providerProfile": "test"})
        return response.status_code == 503 and response.json()["error"]["code"] == "store_unavailable"

    def _read_memory(self):
        self.memory.append((self.turns, psutil.Process(self.server.process.pid).memory_info().rss))

    def _sleep_randomly(self, max_seconds):
        time.sleep(self._random.uniform(0, max_seconds))
