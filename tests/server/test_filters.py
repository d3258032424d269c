"""The filters of execution lists."""

from tests.support.server import make_unique_text


def run_batch(user, divisors):
    divide = {"type": "set", "value": "{{ 1 / item }}"}
    loop = {"type": "loop", "for_each": divisors, "on_error": "continue", "nodes": {"divide": divide}}
    execution = user.execution(user.run({"name": "batch", "nodes": {"each": loop}}).execution_id, wait=30)
    assert execution.status == "completed"
    return execution.trace_id


def test_filter_by_failed_iterations(server):
    user = server.get_user(make_unique_text("user"))
    partial, complete = run_batch(user, [1, 0]), run_batch(user, [1, 2])

    for value, expected in ((True, [partial]), (False, [complete]), (None, [complete, partial])):
        assert [info.trace_id for info in user.executions(has_failed_iterations=value).items] == expected
    output = server.run_cli("list", "--failed-iterations", user=user).stdout
    assert ("completed (1 failed)" in output, complete in output) == (True, False)
    last_rows = [user.trace(trace_id).rows[-1] for trace_id in (partial, complete)]
    assert [(row.title, row.tone) for row in last_rows] == [
        ("Completed (failed iterations: 1)", "warning"),
        ("Completed", "success"),
    ]
