"""A retry or a rerun repeats no side effect without confirmation."""

import asyncio
import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.process import reserve_port
from tests.support.model import call, fail, respond_in_order, say
from tests.support.receiver import Receiver
from tests.support.server import format_profile, format_table, get_api_error, make_unique_text, wait_until
from tests.workflows.support import (
    APPROVAL_NODE,
    get_statuses,
    make_agent,
    make_loop,
    make_set,
    make_shell,
    make_workflow,
    run_workflow,
    wait_for_execution,
)
from wakeline.client import ApiError
from wakeline.config import Config
from wakeline.core.time import DAY, now_ms
from wakeline.storage import encrypted_values, retention
from wakeline.storage.backup import create_backup, restore_backup

UNKNOWN_OUTCOME_ERROR = (409, "outcome_unknown")


@pytest.fixture(scope="module")
def shared_receiver():
    with contextlib.closing(Receiver()) as started:
        yield started


@pytest.fixture
def receiver(shared_receiver):
    shared_receiver.reset()
    return shared_receiver


@pytest.fixture(scope="module")
def server(model, create_server, tmp_path_factory):
    config = format_profile("test", model, max_retries=0, approval="never")
    config += format_profile("strict", model, max_retries=0, approval="never", redaction="strict")
    config += format_table("workspaces.default", approval="never", http_allow=["127.0.0.1"])
    with contextlib.closing(create_server(tmp_path_factory.mktemp("server"), config)) as started:
        yield started.start()


def retry_and_wait(user, execution, **options):
    return wait_for_execution(user, user.retry(execution.execution_id, **options))


def get_actions(user, execution):
    return {step.node: step.action for step in user.plan_retry(execution.execution_id).steps}


def count_lines(server, directory_id, name="log"):
    path = server.get_directory(directory_id) / "work" / name
    return len(path.read_text().splitlines()) if path.exists() else 0


def make_batch(receiver, items, **fields):
    body = {"pay": receiver.make_node("{{ item }}", **fields)}
    return make_workflow({"each": make_loop(body, "{{ item }}", for_each=items, on_error="continue")})


def test_moved_items_are_reused(server, ana, receiver):
    """Equal items are matched by count."""
    receiver.set_faults(label0=[500], label3=[500])
    label = make_loop(
        {"ask": receiver.make_node("label{{ index }}")}, "{{ item }}", for_each=list("abaac"), on_error="continue"
    )
    email = make_loop({"send": receiver.make_node("{{ item }}")}, for_each='{{ nodes.label.outputs | reject("none") }}')
    first = run_workflow(
        ana, make_workflow({"label": label, "email": email, "notify": receiver.make_node("n", needs=["email"])})
    )

    assert get_actions(ana, first) == {
        **{f"label.{index}.ask": "run" if index in (0, 3) else "reuse" for index in range(5)},
        "email": "undetermined",
        "notify": "reuse",
    }
    assert "run 2, undetermined 1, reuse 4" in server.run_cli("retry", first.trace_id, "--dry-run").stdout
    assert ana.execution(first.execution_id).retries == []

    second = retry_and_wait(ana, first)
    assert [receiver.effects[name] for name in "abcn"] == [3, 1, 1, 1]
    [listed] = ana.execution(first.execution_id).retries
    assert (listed.execution_id, listed.fixed) == (second.execution_id, ["label.0.ask", "label.3.ask"])
    assert f"{second.trace_id}, completed, fixed label.0.ask" in server.run_cli("inspect", first.trace_id).stdout


def test_unmoved_equal_item_keeps_result(ana, receiver):
    """Its inputs read `index`."""
    receiver.set_faults(label0=[500])
    label = make_loop({"ask": receiver.make_node("label{{ index }}")}, "spam", count=3, on_error="continue")
    send = receiver.make_node("{{ item }}{{ index }}", **{"if": "item is not none"})
    retry_and_wait(
        ana,
        run_workflow(
            ana,
            make_workflow({"label": label, "email": make_loop({"send": send}, for_each="{{ nodes.label.outputs }}")}),
        ),
    )
    assert [receiver.effects[f"spam{index}"] for index in range(3)] == [1, 1, 1]


def test_moved_item_reading_index_needs_confirmation(ana, receiver):
    receiver.set_faults(label0=[500])
    label = make_loop(
        {"ask": receiver.make_node("label{{ index }}")}, "{{ item }}", for_each=list("abc"), on_error="continue"
    )
    send = receiver.make_node("{{ item }}", json="{{ index }}")
    email = make_loop({"send": send}, for_each='{{ nodes.label.outputs | reject("none") }}')
    second = retry_and_wait(ana, run_workflow(ana, make_workflow({"label": label, "email": email})))

    assert (receiver.effects["a"], receiver.effects["b"], receiver.effects["c"], second.status) == (1, 1, 1, "failed")
    [stopped] = ana.iterations(second.execution_id, "email", status="failed").items
    assert (stopped.item, stopped.error.code) == ("b", "outcome_unknown")
    assert get_actions(ana, second)["email.1.send"] == "confirm"
    assert get_api_error(ana.retry, second.execution_id) == (409, "outcome_unknown")

    third = wait_for_execution(ana, ana.retry(second.execution_id, confirm_unknown=True))
    assert (receiver.effects["a"], receiver.effects["b"], receiver.effects["c"], third.status) == (1, 2, 2, "completed")


def make_stale_workflow(receiver, **nodes):
    """Returns a workflow in which `nodes` need a loop whose only iteration fails once."""
    receiver.set_faults(flaky=[500])
    each = make_loop({"call": receiver.make_node("flaky")}, count=1, on_error="continue")
    return make_workflow({"each": each} | {name: node | {"needs": ["each"]} for name, node in nodes.items()})


def get_step(user, execution, path):
    return next(step for step in user.plan_retry(execution.execution_id).steps if step.node == path)


@pytest.mark.parametrize("node_type", ["shell", "agent", "subflow"])
def test_stale_side_effect_needs_confirmation(server, ana, model, receiver, node_type):
    node, path = make_shell("echo >> log"), "pay"
    if node_type == "agent":
        node = make_agent(script_payment(model, say("Paid.")))
    elif node_type == "subflow":
        stored = ana.put_workflow(make_workflow({"inner": node}), workflow_id=make_unique_text("sub"))
        node, path = {"type": "subflow", "workflow": stored.workflow_id}, "pay.inner"
    first = run_workflow(ana, make_stale_workflow(receiver, pay=node))
    step = get_step(ana, first, path)
    assert (step.action, "needs confirmation" in step.reason) == ("undetermined", True)

    second = retry_and_wait(ana, first)
    assert (second.error.code, count_lines(server, first.execution_id)) == ("outcome_unknown", 1)
    assert "has new results" in second.error.message
    assert (get_step(ana, second, path).action, get_api_error(ana.retry, second.execution_id)) == (
        "confirm",
        UNKNOWN_OUTCOME_ERROR,
    )

    assert retry_and_wait(ana, second, confirm_unknown=True).status == retry_and_wait(ana, first).status == "completed"
    assert count_lines(server, first.execution_id) == 2


def test_plan_predicts_stale_failure_after_rerun(server, ana, receiver):
    nodes = {"pay": make_shell("echo >> log"), "post": receiver.make_node("post")}
    first = run_workflow(ana, make_stale_workflow(receiver, **nodes))
    wait_for_execution(ana, ana.rerun(first.execution_id, "each", 0))

    assert get_actions(ana, first) == {"each.0.call": "reuse", "pay": "run", "post": "reuse"}
    assert "will fail with outcome_unknown. Repeating it needs confirmation" in get_step(ana, first, "pay").reason
    assert retry_and_wait(ana, first).nodes["pay"].error.code == "outcome_unknown"
    assert (count_lines(server, first.execution_id), receiver.effects["post"]) == (1, 1)


def test_confirmation_lasts_until_stale_node_completes(server, ana, receiver):
    fails_second_time = make_shell("echo >> log; [ $(wc -l < log) != 2 ]")
    first = run_workflow(ana, make_stale_workflow(receiver, pay=fails_second_time))
    assert retry_and_wait(ana, retry_and_wait(ana, first), confirm_unknown=True).error.code == "shell_failed"
    assert (retry_and_wait(ana, first).status, count_lines(server, first.execution_id)) == ("completed", 3)

    wait_for_execution(ana, ana.rerun(first.execution_id, "each", 0, from_start=True))
    assert (retry_and_wait(ana, first).error.code, count_lines(server, first.execution_id)) == ("outcome_unknown", 3)


def test_rerun_reuses_result_of_moved_item(ana, receiver):
    receiver.set_faults(label0=[500], b=[500])
    label = make_loop(
        {"ask": receiver.make_node("label{{ index }}")}, "{{ item }}", for_each=["a", "b"], on_error="continue"
    )
    email = make_loop({"send": receiver.make_node("{{ item }}")}, for_each='{{ nodes.label.outputs | reject("none") }}')
    first = run_workflow(ana, make_workflow({"label": label, "email": email}))
    retry_and_wait(ana, first)

    assert wait_for_execution(ana, ana.rerun(first.execution_id, "email", 0)).nodes["send"].reused
    assert (receiver.effects["a"], receiver.effects["b"]) == (1, 1)


@pytest.mark.parametrize("source", ["node", "output"])
def test_plan_predicts_expression_failure(ana, receiver, source):
    body, output = ("{{ item.key }}", "{{ index }}") if source == "node" else (1, "{{ item.key }}")
    label = make_loop({"read": make_set(body)}, output, for_each=[{"key": 0}, {}], on_error="continue")
    email = make_loop({"send": receiver.make_node("{{ item }}")}, for_each='{{ nodes.label.outputs | reject("none") }}')
    report = receiver.make_node("report", json="{{ nodes.label.failed }}")
    first = run_workflow(ana, make_workflow({"label": label, "email": email, "report": report}))

    assert get_actions(ana, first) == {
        **dict.fromkeys(["label.0.read", "email.0.send", "report"], "reuse"),
        "label.1.read": "run" if source == "node" else "reuse",
    }
    retry_and_wait(ana, first)
    assert receiver.effects == {"0": 1, "report": 1}


def test_plan_omits_nodes_after_certain_failure(ana, receiver):
    each = make_loop({"read": make_set("{{ item.key }}")}, for_each=[{}, {"key": 1}])
    poll = make_loop({"check": make_set(1)}, until="false", max_iterations=1)
    dependents = {f"after_{name}": receiver.make_node(name, needs=[name]) for name in ("each", "poll")}
    first = run_workflow(ana, make_workflow({"each": each, "poll": poll, **dependents}))

    assert get_actions(ana, first) == {"each.0.read": "run", "poll.0.check": "reuse", "poll": "run"}
    assert get_statuses(retry_and_wait(ana, first)) == get_statuses(first)


def test_plan_lists_confirmed_node_that_was_skipped(ana, receiver):
    receiver.set_faults(label=[500], check=[None, 500], pay=["disconnect"])
    body = {
        "inner": make_loop({"label": receiver.make_node("label")}, count=1, on_error="continue"),
        "check": receiver.make_node("check", method="PUT", needs=["inner"]),
        "pay": receiver.make_node("pay", needs=["check"]),
    }
    first = run_workflow(ana, make_workflow({"each": make_loop(body, count=1, on_error="continue")}))
    retry_and_wait(ana, first, confirm_unknown=True)

    assert get_actions(ana, first)["each.0.pay"] == "run"


def test_second_retry_builds_on_first(ana, receiver):
    receiver.set_faults(b=[500])
    first = run_workflow(ana, make_batch(receiver, ["a", "b"]))
    assert retry_and_wait(ana, first).nodes["each"].output == retry_and_wait(ana, first).nodes["each"].output
    wait_for_execution(ana, ana.rerun(first.execution_id, "each", 1))
    assert receiver.effects == {"a": 1, "b": 1}


def test_only_one_concurrent_retry_is_accepted(ana, receiver):
    receiver.set_faults(a=[500, "hang"])
    first = run_workflow(ana, make_batch(receiver, ["a"]))
    with ThreadPoolExecutor(6) as pool:
        responses = list(pool.map(lambda _: ana.http.post(f"/executions/{first.execution_id}/retry"), range(6)))

    [accepted] = [response.json()["executionId"] for response in responses if response.status_code == 202]
    conflicts = [response.json()["error"] for response in responses if response.status_code == 409]
    assert [error["details"]["executionId"] for error in conflicts] == [accepted] * 5
    assert get_api_error(ana.rerun, first.execution_id, "each", 0) == (409, "execution_unfinished")
    ana.cancel(accepted)


def test_unfinished_rerun_blocks_only_overlapping_work(server, ana, receiver):
    receiver.set_faults(a=[500, "hang"], b=[500])
    first = run_workflow(ana, make_batch(receiver, ["a", "b"]))
    rerun = ana.rerun(first.execution_id, "each", 0)

    for action in (lambda: ana.retry(first.execution_id), lambda: ana.rerun(first.execution_id, "each", 0)):
        with pytest.raises(ApiError, match=rerun.trace_id):
            action()
    other = wait_for_execution(ana, ana.rerun(first.execution_id, "each", 1))
    assert other.status == "completed"
    with pytest.raises(Exception, match=r"(?i)unique"):
        server.run_sql(
            "UPDATE commands SET finished_at = NULL, lineage_lock = "
            f"(SELECT lineage_lock FROM commands WHERE id = '{rerun.execution_id}') WHERE id = '{other.execution_id}'"
        )
    ana.cancel(rerun.execution_id)


def test_retry_reuses_nodes_of_failed_rerun(ana, receiver):
    receiver.set_faults(pay=[500], mail=[500, 500, 500])
    body = {"pay": receiver.make_node("pay"), "mail": receiver.make_node("mail", needs=["pay"])}
    first = run_workflow(ana, make_workflow({"each": make_loop(body, count=1)}))
    for _ in range(2):
        assert wait_for_execution(ana, ana.rerun(first.execution_id, "each", 0)).status == "failed"
    assert receiver.effects == {"pay": 1}

    wait_for_execution(ana, ana.rerun(first.execution_id, "each", 0, from_start=True))
    assert (retry_and_wait(ana, first).status, receiver.effects) == ("completed", {"pay": 2, "mail": 1})


def test_from_start_excludes_older_results(ana, receiver):
    receiver.set_faults(a=[None, 500])
    first = run_workflow(ana, make_workflow({"a": receiver.make_node("a"), "b": receiver.make_node("b", needs=["a"])}))
    retry_and_wait(ana, retry_and_wait(ana, first, from_start=True))
    assert receiver.effects == {"a": 2, "b": 2}


def test_canceled_command_needs_confirmation(server, ana):
    execution_id = ana.run(
        make_workflow({"pay": make_shell("echo >> log; [ $(wc -l < log) = 2 ] || sleep 100")})
    ).execution_id
    wait_until(lambda: count_lines(server, execution_id))
    canceled = ana.cancel(execution_id)

    assert (canceled.nodes["pay"].status, canceled.nodes["pay"].error.code) == ("canceled", "outcome_unknown")
    assert (get_api_error(ana.retry, execution_id), get_actions(ana, canceled)) == (
        UNKNOWN_OUTCOME_ERROR,
        {"pay": "confirm"},
    )
    assert (
        retry_and_wait(ana, canceled, confirm_unknown=True).status
        == retry_and_wait(ana, canceled).status
        == "completed"
    )
    assert count_lines(server, execution_id) == 2


@pytest.mark.parametrize("fault", ["hang", "disconnect", 302, 504])
def test_post_without_result_is_not_repeated(ana, receiver, fault):
    receiver.set_faults(pay=[fault])
    failed = run_workflow(ana, make_workflow({"pay": receiver.make_node("pay", retries=2, timeout="2s")}))
    assert (failed.error.code, get_api_error(ana.retry, failed.execution_id)) == (
        "outcome_unknown",
        UNKNOWN_OUTCOME_ERROR,
    )
    assert receiver.effects.total() == isinstance(fault, str)


@pytest.mark.parametrize(("command", "code"), [("yes", "output_too_large"), (r"printf '\xff'", "shell_failed")])
def test_command_with_unusable_output_is_not_repeated(server, ana, command, code):
    failed = run_workflow(ana, make_workflow({"pay": make_shell(f"echo >> log; {command}", retries=1)}))
    assert (failed.error.code, get_api_error(ana.retry, failed.execution_id)) == (code, UNKNOWN_OUTCOME_ERROR)
    assert count_lines(server, failed.execution_id) == 1


def test_loop_timeout_does_not_repeat_post(ana, receiver):
    receiver.set_faults(pay=["hang"])
    failed = run_workflow(
        ana, make_workflow({"each": make_loop({"pay": receiver.make_node("pay")}, count=1, retries=1, timeout="2s")})
    )
    assert (failed.error.code, receiver.effects) == ("outcome_unknown", {"pay": 1})


def test_idempotent_and_unsent_requests_are_repeated(ana, receiver):
    receiver.set_faults(put=["disconnect"], keyed=["disconnect"])
    nodes = {
        "put": receiver.make_node("put", method="PUT", retries=1),
        "keyed": receiver.make_node("keyed", idempotent=True, retries=1),
        "unsent": {"type": "http", "method": "POST", "url": f"http://127.0.0.1:{reserve_port()}/"},
    }
    first = run_workflow(ana, make_workflow(nodes))
    assert receiver.effects == {"put": 2, "keyed": 2}
    assert first.error.code == retry_and_wait(ana, first).error.code == "http_failed"


def test_redirected_post_fails_with_new_url(ana, receiver):
    receiver.set_faults(pay=[301])
    error = run_workflow(ana, make_workflow({"pay": receiver.make_node("pay")})).error
    assert (error.code, receiver.effects) == ("http_failed", {})
    assert f"http://{receiver.host}/moved. " in error.message


def test_join_runs_if_skipped_branches_have_defaults(ana):
    nodes = {
        "yes": make_set("y", **{"if": "true"}),
        "no": make_set("n", **{"if": "false"}),
        "join": make_set('{{ nodes.yes.value | default("") }}{{ nodes.no.value | default("") }}'),
        "each": make_loop({"inner": make_set("{{ nodes.no is defined }}")}, "{{ nodes.inner.value }}", count=1),
        "first": make_set("{{ nodes.yes.value | default(nodes.no.value) }}"),
        "second": make_set("{{ nodes.no.value | default(nodes.yes.value) }}"),
        "inline": make_set("{{ nodes.yes.value if nodes.yes is defined else nodes.no.value }}"),
        "block": make_set("{% if nodes.no is defined %}{{ nodes.no.value }}{% else %}{{ nodes.yes.value }}{% endif %}"),
        "bare": make_set('{{ nodes.no.value | default("") }}{{ nodes.no.value }}'),
        "ordered": make_set('{{ nodes.no.value | default("") }}', needs=["no"]),
    }
    execution = run_workflow(ana, make_workflow(nodes, {"all": "{{ [nodes.join.value, nodes.each.outputs] }}"}))
    assert execution.outputs == {"all": ["y", [False]]}
    assert [execution.nodes[name].output for name in ("first", "second", "inline", "block")] == [{"value": "y"}] * 4
    assert (get_statuses(execution)["bare"], get_statuses(execution)["ordered"]) == ("skipped", "skipped")


def script_payment(model, *answers, command="echo >> log"):
    model.on(prompt := make_unique_text(), call("shell", {"command": command}), respond_in_order(*answers))
    return prompt


@pytest.mark.parametrize("retries", [0, 1])
def test_agent_node_continues_from_last_step(server, ana, model, retries):
    first = run_workflow(
        ana, make_workflow({"ask": make_agent(script_payment(model, fail(503), say("Paid.")), retries=retries)})
    )
    assert get_actions(ana, first) == {"ask": "reuse" if retries else "continue"}
    assert retry_and_wait(ana, first).nodes["ask"].output["text"] == "Paid."
    assert count_lines(server, first.execution_id) == 1


def test_continued_agent_gets_new_schema_corrections(server, ana, model):
    steps = respond_in_order(call("shell", {"command": "echo >> log"}), *[say("no")] * 4, say("{}"))
    model.on(prompt := make_unique_text(), steps, anywhere=True)
    first = run_workflow(ana, make_workflow({"ask": make_agent(prompt, output_schema={"type": "object"})}))
    assert (first.error.code, retry_and_wait(ana, first).status) == ("output_invalid", "completed")
    assert count_lines(server, first.execution_id) == 1


def test_turn_continues_across_repeated_retries(server, ana, model):
    failed = ana.run_turn(script_payment(model, fail(503), fail(503), say("Paid.")))
    assert get_actions(ana, failed) == {None: "continue"}
    results = [ana.wait(ana.retry(failed.trace_id).trace_id) for _ in range(3)]
    assert [result.status for result in results] == ["failed", "completed", "completed"]
    assert count_lines(server, failed.session_id) == 1

    ana.wait(ana.retry(failed.trace_id, from_start=True).trace_id)
    assert count_lines(server, failed.session_id) == 2


def test_failed_retry_does_not_restore_old_answer(ana, model):
    prompt, command = make_unique_text("regenerate"), call("shell", {"command": "true"})
    model.on(prompt, respond_in_order(command, fail(503), command), respond_in_order(say("Old."), say("New.")))
    failed = ana.wait(ana.retry(ana.run_turn(prompt).trace_id).trace_id)

    assert failed.status == "failed"
    assert ana.wait(ana.retry(failed.trace_id).trace_id).reply.content == "New."


def test_turn_canceled_during_call_needs_confirmation(server, ana, model):
    """The model is told that the call's outcome is unknown."""
    prompt = script_payment(model, say("Checked."), command="echo >> log; sleep 100")
    session_id = ana.execution(execution_id := ana.start(prompt)).session_id
    wait_until(lambda: count_lines(server, session_id))
    ana.cancel(execution_id)
    assert get_api_error(ana.retry, execution_id) == UNKNOWN_OUTCOME_ERROR

    result = ana.wait(ana.retry(execution_id, confirm_unknown=True).trace_id)
    assert "Outcome unknown" in model.wait_for(lambda request: request.prompt == prompt and request.results).results[0]
    assert [row.status for row in ana.get_tool_rows(result.trace_id)] == ["unknown"]
    assert (result.reply.content, count_lines(server, session_id)) == ("Checked.", 1)


def test_turn_without_checkpoints_needs_confirmation(ana, model):
    assert (
        get_api_error(ana.retry, ana.run_turn(script_payment(model, fail(503)), "strict").trace_id)
        == UNKNOWN_OUTCOME_ERROR
    )


def test_turn_retry_can_be_resent_not_duplicated(ana, model):
    model.on(prompt := make_unique_text(), respond_in_order(fail(400), call("shell", {"command": "sleep 100"})))
    path, trace_id = f"/executions/{ana.run_turn(prompt).trace_id}/retry", make_unique_text()
    first, resent, other = (
        ana.http.post(path, json={"traceId": value}) for value in (trace_id, trace_id, make_unique_text())
    )
    assert first.json()["executionId"] == resent.json()["executionId"]
    assert (other.status_code, other.json()["error"]["details"]["traceId"]) == (409, trace_id)
    ana.cancel(trace_id)


def test_pinned_retry_keeps_reused_archives(serve, model):
    server = serve(format_profile("test", model))
    ana = server.ana
    first = run_workflow(ana, make_workflow({"ask": make_agent("Hello")}))
    pinned, ref = ana.pin(retry_and_wait(ana, first).execution_id), first.nodes["ask"].output["archive_ref"]

    server.run_sql("UPDATE archives SET expires_at = 1")
    server.run_on_store(lambda store: store.db.write(retention.expire_batch, now_ms() + DAY))
    assert ana.archive(ref)["terminal_status"] == "completed"
    ana.unpin(pinned.execution_id)
    assert ana.archive(ref)["terminal_status"] == "completed"

    ana.pin(pinned.execution_id)
    ana.delete(first.execution_id)
    assert ana.archive(ref)["terminal_status"] == "completed"
    assert "All is in order" in server.run_cli("verify", *server.store_options).stdout
    ana.unpin(pinned.execution_id)
    ana.delete(pinned.execution_id)
    assert (
        server.run_sql("SELECT count(*) FROM archives")
        == server.run_sql("SELECT count(*) FROM deleted_members")
        == [(0,)]
    )


def test_deletion_or_concurrent_retry_fails_cleanly(ana):
    definition = make_workflow(
        {"write": make_shell("echo kept > note"), "read": make_shell("cat note; exit 1", needs=["write"])}
    )
    with ThreadPoolExecutor(2) as pool:
        for _ in range(5):
            path = f"/executions/{run_workflow(ana, definition).execution_id}"
            retrying, deleting = pool.submit(ana.http.post, f"{path}/retry"), pool.submit(ana.http.delete, path)
            if retrying.result().status_code == 202:
                assert "kept" in ana.execution(retrying.result().json()["executionId"], wait=30).error.message
            else:
                assert (retrying.result().status_code in (404, 409), deleting.result().status_code) == (True, 204)
            deleting.result()


@pytest.mark.standalone
def test_work_unfinished_in_backup_needs_confirmation(serve, receiver, tmp_path):
    server = serve(format_table("workspaces.default", http_allow=["127.0.0.1"]))
    ana = server.ana
    accepted = ana.run(make_workflow({"gate": APPROVAL_NODE, "pay": receiver.make_node("pay", needs=["gate"])}))
    [request] = ana.wait_for_approvals(execution_id := accepted.execution_id)
    server.run_on_store(lambda store: create_backup(store, tmp_path / "backup.zip"))
    ana.decide(execution_id, request.request_id, "approved")
    assert wait_for_execution(ana, accepted).status == "completed"

    server.kill()
    shutil.rmtree(server.data_dir)
    asyncio.run(restore_backup(tmp_path / "backup.zip", server.data_dir, Config()))
    assert wait_for_execution(server.start().ana, accepted).status == "canceled"
    with pytest.raises(ApiError, match="restored backup"):
        ana.retry(execution_id)
    ana.cancel(ana.retry(execution_id, confirm_unknown=True).execution_id)
    assert not ana.plan_retry(execution_id).needs_confirmation
    assert receiver.effects == {"pay": 1}


@pytest.mark.standalone
def test_restart_does_not_reset_node_timeout(serve):
    server = serve(format_table("workspaces.default", approval="never"))
    accepted = server.ana.run(make_workflow({"wait": make_shell("sleep 100", idempotent=True, timeout="20s")}))
    wait_until(lambda: server.run_sql("SELECT 1 FROM checkpoints WHERE name LIKE '%node_worked'"))
    server.kill()

    # As if all but 1 ms had been used before the crash.
    used = {"wait#.1:node_worked": b"19999"}
    server.run_on_store(lambda store: store.db.write(encrypted_values.save_checkpoints, accepted.execution_id, used))
    assert server.start().ana.execution(accepted.execution_id, wait=15).error.code == "timeout"
