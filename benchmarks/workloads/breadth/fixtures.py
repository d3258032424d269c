"""The records that the cases read and change. They are created through the API, identically in every store."""

import secrets
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

from aiohttp import ClientSession, DummyCookieJar

from benchmarks.filler import FIRST_TICKET
from benchmarks.harness import build_clean_environment
from benchmarks.servers import wakeline
from benchmarks.workloads.breadth.stores import DAYS, USERS, Store, build_batch, format_store_config

APPROVAL_WORKFLOW = {"name": "gated", "nodes": {"gate": {"type": "approval", "message": "Go on?"}}}
PROMPT = "What caused the incident?"


class Fixtures:
    """One store's records. `names` has the values for the placeholders in a case."""

    def __init__(self, store: Store, server: wakeline.Wakeline, http: ClientSession) -> None:
        self.store = store
        self.url = server.url
        self.http = http
        self.keys = {"admin": server.key}
        self.names: dict[str, str] = {}
        (config := store.directory / "store.toml").write_text(format_store_config(store.url))
        self.store_options = ["--data-dir", str(store.data_dir), "--config", str(config)]

    def build_headers(self, user: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.keys[user]}", "Origin": self.url, "Accept": "application/json"}

    async def request(self, method: str, path: str, body: object = None) -> Any:
        async with self.http.request(method, path, json=body, headers=self.build_headers("ana")) as response:
            return await response.json()

    async def wait_for_end(self, accepted: Any) -> dict[str, str]:
        while (execution := await self.request("GET", f"/executions/{accepted['traceId']}?wait=60"))["waitingFor"]:
            pass
        return {"id": execution["executionId"], "trace_id": execution["traceId"], "ref": execution["archiveRef"]}

    async def create_session(self) -> dict[str, str]:
        response = await self.request("POST", "/v1/agent/sessions", {"providerProfile": "bench"})
        return {"session_id": response["session"]["sessionId"]}

    async def create_turn(self, session: dict[str, str] | None = None) -> dict[str, str]:
        session = session or await self.create_session()
        accepted = await self.request("POST", "/v1/agent/chat", {"sessionId": session["session_id"], "message": PROMPT})
        run = accepted["agentRun"]
        return session | await self.wait_for_end(accepted) | {"run_id": run["runId"], "command_id": run["commandId"]}

    async def create_approval(self) -> dict[str, str]:
        """Starts a workflow and waits until it requests approval."""
        accepted = await self.request("POST", "/executions", {"definition": APPROVAL_WORKFLOW})
        return await self._wait_for_approval(accepted["executionId"])

    async def create_grant(self) -> dict[str, str]:
        """Runs a turn, and approves its first call for the whole session."""
        response = await self.request("POST", "/v1/agent/sessions", {"providerProfile": "always_ask"})
        session_id = response["session"]["sessionId"]
        accepted = await self.request("POST", "/v1/agent/chat", {"sessionId": session_id, "message": PROMPT})
        approval = await self._wait_for_approval(accepted["executionId"])
        decision = {"requestId": approval["request_id"], "decision": "approved", "scope": "session"}
        await self.request("POST", f"/executions/{approval['id']}/approve", decision)
        await self.wait_for_end(accepted)
        [grant] = (await self.request("GET", f"/v1/agent/sessions/{session_id}/grants"))["items"]
        return {"session_id": session_id, "grant_id": grant["grantId"]}

    async def _wait_for_approval(self, id: str) -> dict[str, str]:
        while not (approvals := (await self.request("GET", f"/executions/{id}?wait=0.005"))["approvals"]):
            pass
        return {"id": id, "request_id": approvals[0]["requestId"]}

    async def create_paused_workflow(self) -> dict[str, str]:
        gate = await self.create_approval()
        await self.request("POST", f"/executions/{gate['id']}/pause")
        return gate

    async def save_workflow(self) -> dict[str, str]:
        response = await self.request("PUT", "/workflows", {"definition": build_batch(generate_name())})
        return {"workflow_id": response["workflowId"]}

    async def create_records(self) -> None:
        home = self.store.directory
        for user in USERS:
            # `user add` fails for a user that the store already has, so the key comes from `user rotate`.
            command = [wakeline.PROGRAM, "user", "add", user, *self.store_options]
            subprocess.run(command, env=build_clean_environment(home), capture_output=True)
            self.keys[user] = wakeline.run_cli(home, "user", "rotate", user, *self.store_options)
        session = await self.create_session()
        for _ in range(20):
            self.names |= await self.create_turn(session)
        await self.request("PUT", "/workflows", {"definition": build_batch("nightly")})
        for name, items in (("flow", 500), ("short_flow", 2)):
            submitted = {"workflowId": "nightly", "inputs": {"items": ["an item"] * items}}
            self.names[name] = (await self.wait_for_end(await self.request("POST", "/executions", submitted)))["id"]
        for _ in range(3):
            await self.request("POST", f"/executions/{(await self.create_approval())['id']}/cancel")
            await self.create_approval()
        midway = (datetime.now(UTC) - timedelta(days=DAYS // 2)).strftime("%Y-%m-%dT%H:%M:%SZ")
        self.names |= {"workflow_id": "nightly", "cid": "each", "index": "0", "path": "each", "midway": midway}
        self.names |= {"rare": f"INV-{FIRST_TICKET + 4411}", "occasional": "unpacking", "common": "ticket"}


@asynccontextmanager
async def serve_fixtures(store: Store) -> AsyncIterator[Fixtures]:
    async with (
        store.serve() as server,
        ClientSession(server.url, raise_for_status=True, cookie_jar=DummyCookieJar()) as http,
    ):
        fixtures = Fixtures(store, server, http)
        await fixtures.create_records()
        yield fixtures


def generate_name() -> str:
    return f"n{secrets.token_hex(6)}"
