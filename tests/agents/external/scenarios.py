"""The tests that every external agent must pass with its real program. A subclass configures and scripts it."""

import contextlib
import secrets
import shutil
import threading

import httpx2
import pytest

from cluster.process import reserve_port
from tests.export.test_otlp import get_attributes
from tests.sessions.test_workspace_changes import run_git
from tests.support.model import block_until, calls, fail, say
from tests.support.model.script import OUTPUT_TOKENS
from tests.support.server import (
    PROVIDER_KEY,
    Server,
    find_processes_named,
    format_table,
    get_api_error,
    make_unique_text,
    wait_until,
)
from tests.workflows.support import make_agent, make_workflow, run_workflow
from wakeline.core.limits import MAX_SEQ
from wakeline.export.otlp.spans import SpanBuilder
from wakeline.storage.events import load_node_events
from wakeline.storage.executions import get_execution

CANARY = "canary-of-the-servers-environment"


def get_exported_tokens(server, result):
    """Returns the output tokens of each `chat` span."""

    async def build_chat_spans(store):
        spans = SpanBuilder(await store.db.read(get_execution, result.execution_id), str)
        events = await load_node_events(store.db, result.execution_id, None, 0, MAX_SEQ)
        return [
            get_attributes(span) for item in events for span in spans.add_event(item) if span.name.startswith("chat")
        ]

    return [item["gen_ai.usage.output_tokens"] for item in server.run_on_store(build_chat_spans)]


class Scenarios:
    def get_settings(self, model):
        """Returns the profile's keys, with `base_url` set to the scripted model."""
        raise NotImplementedError

    def make_shell_call(self, command):
        """Returns the step in which the model asks the program to run `command`."""
        raise NotImplementedError

    def add_script(self, model, prompt, *steps):
        model.on(prompt, *steps)

    def get_extra_tables(self, model):
        """Returns further config tables for the subclass's own tests."""
        return []

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, model, tmp_path_factory):
        """One server for the class. The profile `test` needs no approval, and `always_ask` needs one for every call."""
        scenarios = cls()
        settings = {"api_key_env": "SCRIPTED_KEY", **scenarios.get_settings(model)}
        unreachable_url = settings["base_url"].replace(
            model.base_url("anthropic"), f"http://127.0.0.1:{reserve_port()}"
        )
        run_git(repository := tmp_path_factory.mktemp("repository"), "init", "-q")
        config = [
            format_table("profiles.test", **settings, approval="never"),
            format_table("profiles.always_ask", **settings, approval="always"),
            format_table("profiles.unreachable", **settings | {"base_url": unreachable_url}, timeout="8s"),
            format_table("profiles.priced", **settings, approval="never") + "price = {input = 0, output = 1e6}\n",
            format_table("workspaces.git", path=repository, members=["*"]),
            format_table("workspaces.limited", tmp_limit="64MiB"),
            format_table("workspaces.online", network=True),
            *scenarios.get_extra_tables(model),
        ]
        directory = tmp_path_factory.mktemp("agent")
        with contextlib.closing(Server(directory, "".join(config), env={"CANARY": CANARY})) as server:
            yield server.start()

    def run_command(self, server, model, command, session="test", **options):
        """Runs `command` in a turn, and returns the output that the model received."""
        prompt = make_unique_text()
        self.add_script(model, prompt, self.make_shell_call(command), lambda request: say(request.results[-1]))
        result = server.ana.run_turn(prompt, session, **options)
        assert result.status == "completed", result.error
        return result.reply.content

    def test_exceeded_resource_limit_fails_turn_by_name(self, server, model):
        self.add_script(
            model,
            prompt := make_unique_text(),
            self.make_shell_call("head -c 70M /dev/zero > /dev/shm/a; sleep 30"),
            say("Done."),
        )
        result = server.ana.run_turn(prompt, server.ana.create_session("test", workspace="limited"))
        assert result.status == "failed"
        assert "tmp_limit=64MiB" in result.error.message

    def test_exported_password_is_masked_everywhere(self, server, model):
        prompt, password = make_unique_text(), f"Falcon{secrets.token_hex(3)}7"
        self.add_script(
            model,
            prompt,
            self.make_shell_call(f"export PASSWORD={password}; echo $PASSWORD"),
            say(f"It is {password}."),
        )
        result = server.ana.run_turn(prompt)
        assert result.reply.content == f"It is {password}."
        assert "[REDACTED]" in server.ana.get_tool_rows(result.trace_id)[0].body
        archive = server.ana.archive(result.archive_ref, mode="detail")
        assert (
            password not in f"{server.ana.export(result.trace_id)} {server.ana.events(result)} {archive} {server.log}"
        )

    def test_command_cannot_install_git_hook(self, server, model):
        session = server.ana.create_session("test", workspace="git")
        hook_command = "touch .git/hooks/pre-commit; git init -q nested; touch nested/.git/hooks/pre-commit"
        assert "Read-only" in self.run_command(server, model, hook_command, session)
        assert "pre-commit.wakeline-disabled" in self.run_command(
            server, model, "ls nested/.git/hooks; rm -rf nested", session
        )

    def test_tool_call_and_answer_are_recorded(self, server, model):
        prompt = make_unique_text()
        self.add_script(
            model, prompt, calls(self.make_shell_call("echo $((6 * 7))"), text="Let me see."), say("It is 42.")
        )
        session = server.ana.create_session("test")
        result = server.ana.run_turn(prompt, session)

        assert result.reply.content == "It is 42."
        [call] = server.ana.get_tool_rows(result.trace_id)
        assert (call.status, "42" in call.body) == ("success", True)
        assert server.ana.archive(result.archive_ref)["statuses"] == {"success": 1}
        span_tokens = get_exported_tokens(server, result)
        assert (len(span_tokens), sum(span_tokens)) == (2, 2 * OUTPUT_TOKENS)
        home = server.get_directory(session.session_id) / "home"
        assert home.stat().st_mode & 0o777 == 0o700
        assert PROVIDER_KEY in str(model.wait_for(lambda request: prompt in request.text).headers)
        server.ana.delete_session(session.session_id)
        wait_until(lambda: not home.exists())

    @pytest.mark.parametrize("decision", ["approved", "rejected"])
    def test_permission_requests_become_approvals(self, server, model, decision):
        prompt, session = make_unique_text(), server.ana.create_session("always_ask")
        self.add_script(model, prompt, self.make_shell_call("touch made"), say("Done."))
        trace_id = server.ana.start(prompt, session)
        [request] = server.ana.wait_for_approvals(trace_id)
        assert "touch made" in str(request.arguments)
        server.ana.decide(trace_id, request.request_id, decision, reason=(reason := make_unique_text("reason")))
        server.ana.wait(trace_id)

        assert (server.get_directory(session.session_id) / "work/made").exists() == (decision == "approved")
        [call] = server.ana.get_tool_rows(trace_id)
        assert call.status == ("success" if decision == "approved" else "rejected")
        result_request = model.wait_for(lambda request: prompt in request.text and request.results)
        assert (reason in result_request.text) == (decision == "rejected")

    def test_provider_error_fails_turn(self, server, model):
        self.add_script(model, prompt := make_unique_text(), fail(400, "the scripted error"))
        result = server.ana.run_turn(prompt)
        assert (result.status, result.reply, result.error.code) == ("failed", None, "provider_error")

    def test_unreachable_provider_fails_within_timeout(self, server):
        result = server.ana.run_turn(make_unique_text(), "unreachable")
        assert (result.status, result.error.code in ("timeout", "provider_unavailable")) == ("failed", True)

    def test_cancel_leaves_no_process_or_output(self, server, model):
        """No output of the canceled turn appears in the next one."""
        first, second, name = make_unique_text(), make_unique_text(), make_unique_text("sleeper")
        session = server.ana.create_session("test")
        self.add_script(model, first, self.make_shell_call(f"(exec -a {name} sleep 60); echo OLD"), say("OLD answer"))
        self.add_script(model, second, say("new answer"))
        trace_id = server.ana.start(first, session)
        wait_until(lambda: find_processes_named(name))
        assert server.ana.cancel(trace_id).status == "canceled"
        assert find_processes_named(name) == []

        result = server.ana.run_turn(second, session)
        assert result.reply.content == "new answer"
        assert "OLD" not in server.ana.export(result.trace_id)
        canceled = server.ana.result(trace_id)
        assert [row.status for row in server.ana.get_tool_rows(trace_id)] == ["canceled"]
        assert (canceled.status, canceled.trace_summary.usage.output_tokens) == ("canceled", OUTPUT_TOKENS)

    def test_truncated_output_is_marked_with_true_size(self, server, model):
        # On a busy machine, OpenCode drops what it has not yet read when a command exits.
        self.add_script(model, prompt := make_unique_text(), self.make_shell_call("seq 200000; sleep 2"), say("Done."))
        events = server.ana.trace(server.ana.run_turn(prompt).trace_id).events
        [output] = [event.payload["result"] for event in events if event.type == "tool.finished"]
        assert (output["cut"], output["size"]) == (True, sum(len(f"{n + 1}\n") for n in range(200_000)))
        assert output["value"].startswith("1\n2\n")

    def test_background_process_ends_with_turn(self, server, model):
        name = make_unique_text("sleeper")
        self.run_command(
            server, model, f"setsid bash -c 'exec -a {name} sleep 60' >/dev/null 2>&1 & sleep 0.3; echo on"
        )
        assert find_processes_named(name) == []

    def test_thread_resumes_after_crash_or_fails_explicitly(self, server, model):
        first, second, interrupted_prompt, third = (make_unique_text() for _ in range(4))
        session, other_session = server.ana.create_session("test"), server.ana.create_session("test")
        self.add_script(model, first, say("the first answer"))
        self.add_script(model, interrupted_prompt, block_until(threading.Event(), say("never")))
        for prompt in (second, third):
            self.add_script(model, prompt, say("resumed"))
        assert server.ana.run_turn(first, session).status == "completed"
        interrupted_id = server.ana.start(interrupted_prompt, session)
        model.wait_for(lambda request: interrupted_prompt in request.text)
        running_prompt, approval_prompt, name = make_unique_text(), make_unique_text(), make_unique_text("sleeper")
        for prompt in (running_prompt, approval_prompt):
            self.add_script(model, prompt, self.make_shell_call(f"(exec -a {name} sleep 60)"))
        running_id, waiting_id = (
            server.ana.start(running_prompt, other_session),
            server.ana.start(approval_prompt, "always_ask"),
        )
        workflow_id = server.ana.run(make_workflow({"ask": make_agent(approval_prompt, "always_ask")})).execution_id
        for trace_id in (waiting_id, workflow_id):
            server.ana.wait_for_approvals(trace_id)
        wait_until(lambda: find_processes_named(name))
        wait_until(lambda: any(event.payload.get("usage") for event in server.ana.trace(running_id).events))
        server.restart()

        for trace_id, status in ((running_id, "unknown"), (waiting_id, "canceled")):
            result = server.ana.wait(trace_id)
            assert [row.status for row in server.ana.get_tool_rows(trace_id)] == [status]
            assert server.ana.archive(result.archive_ref)["statuses"] == {status: 1}
        assert server.ana.result(running_id).trace_summary.usage.output_tokens == OUTPUT_TOKENS
        assert [server.ana.wait(trace_id).error.code for trace_id in (interrupted_id, workflow_id)] == [
            "outcome_unknown"
        ] * 2
        assert not list(server.get_directory(workflow_id).glob("home*"))
        assert server.ana.run_turn(second, session).reply.content == "resumed"
        request = model.wait_for(lambda request: second in request.text and request.tools)
        assert first in request.text
        assert "the first answer" in request.text
        assert sum(interrupted_prompt in item.text and second not in item.text for item in model.requests) == 1
        assert server.ana.run_turn(third, other_session).status == "completed"

        assert get_api_error(server.ana.retry, running_id) == (409, "outcome_unknown")
        assert server.ana.cancel(server.ana.retry(running_id, confirm_unknown=True).trace_id).retry_of

        # After a kill, the program would still be cleaning up its home directory.
        server.stop()
        shutil.rmtree(server.get_directory(session.session_id) / "home")
        assert server.start().ana.run_turn(third, session).error.code == "thread_resume_failed"

    def test_sessions_resume_in_moved_data_dir(self, model, tmp_path):
        """Without a sandbox, the old directory is accessible, and a program could silently continue in it."""
        settings = {"api_key_env": "SCRIPTED_KEY", "approval": "never", **self.get_settings(model)}
        config = format_table("profiles.test", **settings) + format_table("workspaces.open", sandbox="none")
        with contextlib.closing(Server(tmp_path, config)) as server:
            sessions = [server.start().ana.create_session("test"), server.ana.create_session("test", workspace="open")]
            for session in sessions:
                self.run_command(server, model, "git init -q; echo $((4000 + 411))", session)
            server.stop()
            server.data_dir.rename(new_data_dir := tmp_path / "new")
            shutil.copytree(new_data_dir, server.data_dir, symlinks=True, ignore=shutil.ignore_patterns(".codex-re*"))
            server.store_options[1] = str(new_data_dir)
            old_mtimes = {path: path.stat().st_mtime_ns for path in server.data_dir.rglob("*") if path.is_file()}
            server.start()
            for session in sessions:
                self.add_script(
                    model,
                    prompt := make_unique_text(),
                    self.make_shell_call("pwd"),
                    lambda request: say(request.results[-1]),
                )
                result = server.ana.run_turn(prompt, session)
                assert result.status == "completed", result.error
                assert f"{new_data_dir}/folders/{session.session_id}/work" in result.reply.content
                assert "$((4000 + 411))" in model.wait_for(lambda request, prompt=prompt: prompt in request.text).text
            assert {path: path.stat().st_mtime_ns for path in old_mtimes} == old_mtimes

    def test_commands_cannot_read_keys_or_other_sessions(self, server, model):
        other = server.ana.create_session("test")
        self.run_command(server, model, "echo other", other)
        private_paths = f"{server.data_dir}/secret.key {server.config_file} {server.get_directory(other.session_id)}"
        probes = [
            "env | grep -v ^WAKELINE_API_KEY | cut -c1-200",
            f"cat /proc/*/environ | grep -ac -e {PROVIDER_KEY[:-2]} -e {CANARY[:-2]}",
            f"for path in {private_paths}; do test -e $path && echo SEEN; done",
        ]
        output = self.run_command(server, model, f"{{ {'; '.join(probes)}; echo end; }} 2>/dev/null")

        assert "\n0\nend" in output
        assert not any(text in output for text in (PROVIDER_KEY, CANARY, "SEEN"))
        assert PROVIDER_KEY.encode() not in server.read_stored_bytes()

    def test_runner_key_is_per_turn_and_cannot_approve(self, server, model):
        session, keys = server.ana.create_session("test"), []
        file = server.get_directory(session.session_id) / "work/key"
        for _ in range(2):
            prompt, release_event = make_unique_text(), threading.Event()
            self.add_script(
                model,
                prompt,
                self.make_shell_call('printf %s "$WAKELINE_API_KEY" > key'),
                block_until(release_event, say("Done.")),
            )
            trace_id = server.ana.start(prompt, session)
            model.wait_for(lambda request, prompt=prompt: prompt in request.prompt and request.results)
            keys.append({"Authorization": f"Bearer {file.read_text()}"})
            url = f"{server.url}/executions/{trace_id}"
            assert [httpx2.get(url, headers=key).status_code for key in keys] == [*[401] * (len(keys) - 1), 200]
            approval = {"requestId": "any", "decision": "approved"}
            assert httpx2.post(f"{url}/approve", json=approval, headers=keys[-1]).status_code == 403
            release_event.set()
            assert server.ana.wait(trace_id).status == "completed"

    def test_edits_and_cost_are_recorded_and_erasable(self, server, model):
        """Erasing the user also deletes the program's transcript."""
        user, prompt = server.get_user("leaver"), make_unique_text()
        self.add_script(model, prompt, self.make_shell_call("echo edited > made"), say("Done."))
        result = user.run_turn(prompt, "priced", workspace="git")

        assert [(item.path, item.added) for item in result.changes] == [("made", 1)]
        assert result.trace_summary.usage.cost_usd == user.usage().items[0].cost_usd == 2 * OUTPUT_TOKENS
        server.run_cli("user", "erase", "leaver", "--yes", *server.store_options)
        assert prompt.encode() not in server.read_stored_bytes()

    def test_runs_as_workflow_agent_node(self, server, model):
        self.add_script(model, prompt := make_unique_text(), say('{"n": 1}'))
        result = run_workflow(server.ana, make_workflow({"ask": make_agent(prompt, output_schema={"type": "object"})}))
        assert result.nodes["ask"].output["json"] == {"n": 1}
        assert not list(server.get_directory(result.execution_id).glob("home*"))
