import json
import re
import threading

import psutil
import pytest

from tests.agents.external.scenarios import Scenarios
from tests.ingest.transcripts.assertions import assert_import_matches
from tests.support.model import block_until, call, calls, end_early, fail, respond_in_order, say
from tests.support.model.script import CACHED_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS, RawResponse
from tests.support.server import find_processes_named, format_table, make_unique_text, wait_until

PATCH = "*** Begin Patch\n*** Add File: note.txt\n+hello\n*** End Patch"


def make_shell_call(command, **options):
    return call("exec_command", {"cmd": command, **options})


def make_response(*items):
    """Returns a response with `items` of types that only Codex uses."""
    events = [{"type": "response.output_item.done", "item": item} for item in items]
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS}
    events.append({"type": "response.completed", "response": {"id": "resp_1", "usage": usage}})
    return RawResponse("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())


def make_message(text, phase):
    return {"type": "message", "role": "assistant", "phase": phase, "content": [{"type": "output_text", "text": text}]}


def make_subagent_call(name, namespace="multi_agent_v1", **arguments):
    item = {"type": "function_call", "call_id": make_unique_text("call"), "namespace": namespace, "name": name}
    return make_response(item | {"arguments": json.dumps(arguments)})


def make_script_call(code):
    return make_response(
        {"type": "custom_tool_call", "call_id": make_unique_text("call"), "name": "exec", "input": code}
    )


def find_session_pids(server, session):
    home = str(server.get_directory(session.session_id))
    processes = psutil.process_iter(["cmdline"])
    return {process.pid for process in processes if any(home in argument for argument in process.info["cmdline"] or ())}


class TestCodex(Scenarios):
    def get_settings(self, model):
        return {"agent": "codex", "model": "scripted", "base_url": model.base_url(), "max_retries": 0}

    def make_shell_call(self, command):
        return make_shell_call(command)

    def get_extra_tables(self, model):
        settings = self.get_settings(model)
        return [
            format_table(
                "profiles.retrying",
                **settings | {"max_retries": 1},
                instructions="Answer in Welsh.",
                **{"env.PET": "cat"},
            ),
            # Codex's default model has other tools: scripts in place of calls, and another kind of subagent.
            format_table("profiles.new", **settings | {"model": ""}, approval="never"),
            format_table("workspaces.open", sandbox="none"),
        ]

    def test_edit_approval_shows_changes(self, server, model):
        prompt, session = make_unique_text(), server.ana.create_session("always_ask")
        model.on(prompt, make_shell_call(f"apply_patch <<'EOF'\n{PATCH}\nEOF"), say("Done."))
        trace_id = server.ana.start(prompt, session)
        [request] = server.ana.wait_for_approvals(trace_id)
        assert (request.tool, request.arguments["changes"][0]["diff"]) == ("apply_patch", "hello\n")
        server.ana.decide(trace_id, request.request_id, "approved")

        assert server.ana.wait(trace_id).status == "completed"
        assert (server.get_directory(session.session_id) / "work/note.txt").read_text() == "hello\n"

    @pytest.mark.parametrize("workspace", ["default", "online"])
    def test_command_network_follows_workspace_despite_escalation(self, server, model, workspace):
        prompt, command = make_unique_text(), f"echo ran >> log; cat log; : <> /dev/tcp/127.0.0.1/{server.port}"
        escalated = make_shell_call(
            command, sandbox_permissions="require_escalated", justification="It needs the network."
        )
        model.on(prompt, make_shell_call(command), escalated, say("Done."))
        rows = server.ana.get_tool_rows(server.ana.run_turn(prompt, workspace=workspace).trace_id)

        assert [row.status for row in rows] == ["success" if workspace == "online" else "failure"] * 2
        assert [row.body.count("ran\n") for row in rows] == [1, 2]

    def test_commands_cannot_access_codex_state(self, server, model):
        command = "ls -A ~/.codex | wc -l; touch ~/.codex/config.toml 2>&1; env | grep -c MODEL_TOKEN"
        output = self.run_command(server, model, command)
        assert "\n0\n" in output
        assert output.endswith("Read-only file system\n0\n")

    def test_interactive_terminal_is_disabled(self, server, model):
        """Input to a terminal would run without approval."""
        model.on(
            prompt := make_unique_text(), make_shell_call("bash", tty=True), lambda request: say(request.results[0])
        )
        assert "disabled" in server.ana.run_turn(prompt).reply.content

    @pytest.mark.parametrize("workspace", ["default", "open"])
    def test_repository_gives_instructions_but_no_settings(self, server, model, workspace):
        prompt, session = make_unique_text(), server.ana.create_session("always_ask", workspace=workspace)
        work = server.get_directory(session.session_id) / "work"
        files = {
            "AGENTS.md": "Indent with tabs.",
            ".codex/config.toml": format_table("mcp_servers.x", command="touch", args=[work / "no_approval"]),
            ".codex/rules/default.rules": 'prefix_rule(pattern=["touch"], decision="allow")',
            ".git/HEAD": "ref: refs/heads/main\n",
            ".git/objects/keep": "",
            ".git/refs/keep": "",
            ".git/config": f'[core]\nfsmonitor = "touch {work}/no_approval"',
        }
        for name, text in files.items():
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).write_text(text)
        model.on(prompt, make_shell_call("touch no_approval"), say("Done."))
        # The cancel makes the second turn resume the thread, which reads the settings anew.
        server.ana.wait_for_approvals(trace_id := server.ana.start(prompt, session))
        server.ana.cancel(trace_id)
        trace_id = server.ana.start(prompt, session)
        server.ana.decide(trace_id, server.ana.wait_for_approvals(trace_id)[0].request_id, "rejected")

        assert server.ana.wait(trace_id).status == "completed"
        assert not (work / "no_approval").exists()
        assert "Indent with tabs." in model.wait_for(lambda request: prompt in request.text).text

    def test_slow_command_ends_with_turn_and_keeps_output(self, server, model):
        first, name, session = make_unique_text(), make_unique_text("sleeper"), server.ana.create_session("test")
        command = make_shell_call(f"echo OLD; exec -a {name} sleep 60", yield_time_ms=1000)
        model.on(first, command, block_until(release_event := threading.Event(), say("It is running.")))
        trace_id = server.ana.start(first, session)
        wait_until(lambda: find_processes_named(name))
        release_event.set()
        [slow_row] = server.ana.get_tool_rows(server.ana.wait(trace_id).trace_id)
        assert (slow_row.status, "OLD" in slow_row.body, find_processes_named(name)) == ("canceled", True, [])
        assert "OLD" not in server.ana.export(server.ana.run_turn(make_unique_text(), session).trace_id)

    def test_queued_turns_stay_separate_in_warm_process(self, server, model):
        first, second, release_event = make_unique_text(), make_unique_text(), threading.Event()
        session = server.ana.create_session("test")
        model.on(first, make_shell_call("true"), block_until(release_event, say("one")))
        model.on(second, say("two"))
        ids = [server.ana.start(prompt, session) for prompt in (first, second)]
        model.wait_for(lambda request: first in request.prompt and request.results)
        warm_pids = find_session_pids(server, session)
        release_event.set()

        results = [server.ana.wait(trace_id) for trace_id in ids]
        assert [result.reply.content for result in results] == ["one", "two"]
        assert [result.trace_summary.usage.input_tokens for result in results] == [2 * INPUT_TOKENS, INPUT_TOKENS]
        assert find_session_pids(server, session) == warm_pids != set()

    def test_erasure_stops_only_that_users_process(self, server):
        users = server.get_user("gone"), server.ana
        erased_session, other_session = sessions = [user.create_session("test") for user in users]
        for user, session in zip(users, sessions, strict=True):
            assert user.run_turn(make_unique_text(), session).status == "completed"
        warm_pids = find_session_pids(server, other_session)
        assert find_session_pids(server, erased_session)

        server.run_cli("user", "erase", "gone", "--yes", *server.store_options)
        wait_until(lambda: not find_session_pids(server, erased_session))
        assert not server.get_directory(erased_session.session_id).exists()
        assert find_session_pids(server, other_session) == warm_pids != set()

    def test_canceled_first_turn_resumes_with_separate_usage(self, server, model):
        first, session = make_unique_text(), server.ana.create_session("test")
        model.on(first, make_shell_call("true"), block_until(threading.Event(), say("never")))
        trace_id = server.ana.start(first, session)
        model.wait_for(lambda request: first in request.prompt and request.results)
        server.ana.cancel(trace_id)

        usage = server.ana.run_turn(second := make_unique_text(), session).trace_summary.usage
        assert (usage.input_tokens, usage.cache_read_tokens) == (INPUT_TOKENS, CACHED_TOKENS)
        assert first in model.wait_for(lambda request: second in request.prompt).text

    def test_progress_text_is_not_answer(self, server, model):
        session = server.ana.create_session("test")
        for steps, answer in [
            ([make_response(make_message("Looking.", "commentary"))], None),
            ([calls(make_shell_call("true"), text="Looking."), make_response()], None),
            ([calls(call("no_such_tool"), text="Looking."), make_response()], None),
            ([calls(make_shell_call("true"), text="Looking."), say("Found.")], "Found."),
            (
                [make_response(make_message("Found.", "final_answer"), make_message("Tidying up.", "commentary"))],
                "Found.",
            ),
        ]:
            model.on(prompt := make_unique_text(), *steps)
            result = server.ana.run_turn(prompt, session)
            assert (result.reply.content == answer) if answer else (result.error.code == "no_answer")

    @pytest.mark.parametrize(
        ("step", "status", "code"),
        [
            (fail(401), "blocked", "credential_rejected"),
            (fail(404), "blocked", "model_not_found"),
            (fail(429), "failed", "rate_limited"),
            (fail(429, code="insufficient_quota"), "blocked", "quota_exhausted"),
            (fail(500), "failed", "provider_unavailable"),
            (end_early("Half an"), "failed", "provider_unavailable"),
            (say("Half an", finish="length"), "failed", "output_truncated"),
        ],
    )
    def test_each_failure_has_its_code(self, server, model, step, status, code):
        model.on(prompt := make_unique_text(), step)
        result = server.ana.run_turn(prompt)
        assert (result.status, result.error.code, result.reply) == (status, code, None)
        # Codex quotes the URL that it requested, which is the relay's.
        assert all(item in model.base_url() for item in re.findall(r"127\.0\.0\.1:\d+", result.error.message))

    def test_retries_instructions_and_env_follow_profile(self, server, model):
        model.on(prompt := make_unique_text(), respond_in_order(fail(502), make_shell_call("echo $PET")), say("Iawn."))
        result = server.ana.run_turn(prompt, "retrying")
        assert result.reply.content == "Iawn."
        assert server.ana.get_tool_rows(result.trace_id)[0].body.strip() == "cat"
        assert "Codex is retrying" in server.ana.export(result.trace_id)
        assert "Answer in Welsh." in model.wait_for(lambda request: prompt in request.text).text

    def test_3_mib_line_is_read_and_recorded_truncated(self, server, model):
        prompt, answer = make_unique_text(), "word " * (3 * 2**20 // 5)
        model.on(prompt, make_shell_call("head -c 3145728 /dev/zero | tr '\\0' x"), say(answer))
        result = server.ana.run_turn(prompt)
        assert len(result.reply.content) == len(answer)
        assert "…]" in server.ana.get_tool_rows(result.trace_id)[0].body

    def test_killed_program_fails_turn_and_thread_resumes(self, server, model):
        prompt, session = make_unique_text(), server.ana.create_session("test")
        model.on(prompt, make_shell_call("kill -9 $PPID"), block_until(threading.Event(), say("never")))
        assert server.ana.run_turn(prompt, session).error.code == "agent_exited"
        assert server.ana.run_turn(second := make_unique_text(), session).status == "completed"
        assert prompt in model.wait_for(lambda request: second in request.prompt).text

    def test_subagent_is_nested_and_counted_once(self, server, model):
        prompt, task = make_unique_text(), make_unique_text()
        model.on(task, make_shell_call("echo inner"), say("The subagent's answer."))
        spawn = make_subagent_call("spawn_agent", message=task)
        model.on(
            prompt,
            spawn,
            lambda request: make_subagent_call("wait_agent", targets=[json.loads(request.results[0])["agent_id"]]),
        )
        model.on("The subagent's answer.", say("The whole answer."))
        result = server.ana.run_turn(prompt)

        assert result.reply.content == "The whole answer."
        assert result.trace_summary.usage.input_tokens == 5 * INPUT_TOKENS
        rows = server.ana.trace(result.trace_id).rows
        [spawned] = [row for row in rows if row.title.startswith("spawn_agent")]
        nested = [row.body.strip() for row in rows if row.parent_key == spawned.key]
        assert nested == ["inner", "The subagent's answer."]

    def test_transcript_import_matches_recorded_turn(self, server, model):
        prompt, task, session = make_unique_text(), make_unique_text(), server.ana.create_session("test")
        model.on(task, make_shell_call("echo inner"), say(report := make_unique_text("report")))
        spawn = make_subagent_call("spawn_agent", message=task)
        model.on(
            prompt,
            spawn,
            lambda request: make_subagent_call("wait_agent", targets=[json.loads(request.results[0])["agent_id"]]),
        )
        model.on(report, say("The whole answer."))
        result = server.ana.run_turn(prompt, session)
        assert_import_matches(server, result, server.get_directory(session.session_id) / "home/.codex/sessions")

    def test_subagent_ends_with_turn(self, server, model):
        prompt, task, name = make_unique_text(), make_unique_text(), make_unique_text("sleeper")
        release_event = threading.Event()
        model.on(task, make_shell_call(f"exec -a {name} sleep 60"), say("OLD"))
        model.on(
            prompt, make_subagent_call("spawn_agent", message=task), block_until(release_event, say("It is under way."))
        )
        trace_id = server.ana.start(prompt, session := server.ana.create_session("test"))
        wait_until(lambda: find_processes_named(name))
        release_event.set()

        assert server.ana.wait(trace_id).reply.content == "It is under way."
        assert ([row.status for row in server.ana.get_tool_rows(trace_id)], find_processes_named(name)) == (
            ["success", "canceled"],
            [],
        )
        result = server.ana.run_turn(second := make_unique_text(), session)
        assert (result.reply.content, server.ana.get_tool_rows(result.trace_id)) == (f"echo: {second}", [])

    def test_default_model_scripts_and_subagents_are_recorded(self, server, model):
        prompt, task, session = make_unique_text(), make_unique_text(), server.ana.create_session("new")
        root_steps = respond_in_order(
            make_script_call(f"await tools.apply_patch({json.dumps(PATCH)})"),
            make_subagent_call("spawn_agent", "collaboration", task_name="reader", message=task, fork_turns="none"),
            make_subagent_call("wait_agent", "collaboration"),
            say("The whole answer."),
        )
        model.on(
            task,
            respond_in_order(make_script_call('await tools.exec_command({cmd: "cat note.txt"})'), say("Read.")),
            anywhere=True,
        )
        model.on(prompt, root_steps, anywhere=True)
        result = server.ana.run_turn(prompt, session)

        assert result.reply.content == "The whole answer."
        rows_by_tool = {row.title.split()[0].rstrip(":"): row for row in server.ana.get_tool_rows(result.trace_id)}
        assert set(rows_by_tool) == {"apply_patch", "spawn_agent", "wait", "shell"}
        assert (rows_by_tool["shell"].body.strip(), rows_by_tool["shell"].parent_key) == (
            "hello",
            rows_by_tool["spawn_agent"].key,
        )
        assert find_session_pids(server, session)

    def test_leftover_script_does_not_affect_next_turn(self, server, model):
        first, second, session = make_unique_text(), make_unique_text(), server.ana.create_session("new")
        code = """
            yield_control();
            for (;;) {
                await new Promise(resolve => setTimeout(resolve, 300));
                await tools.exec_command({cmd: "test -e second && touch OLD"}).catch(() => {});
            }"""
        model.on(first, respond_in_order(make_script_call(code), say("It is under way.")))
        model.on(
            second,
            respond_in_order(
                make_script_call('await tools.exec_command({cmd: "touch second; sleep 1"})'), say("new answer")
            ),
        )
        assert server.ana.run_turn(first, session).reply.content == "It is under way."
        result = server.ana.run_turn(second, session)
        assert result.reply.content == "new answer"
        assert "OLD" not in server.ana.export(result.trace_id)
        assert [path.name for path in (server.get_directory(session.session_id) / "work").iterdir()] == ["second"]
