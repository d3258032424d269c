from tests.executions.test_reports import webhook  # noqa: F401
from tests.support.server import format_table, wait_until
from tests.workflows.support import make_loop, make_set, make_workflow, run_workflow


def test_last_iteration_failure_is_notified_once(serve, webhook):  # noqa: F811
    webhook.is_up = True
    server = serve(format_table("notify", url=f"http://127.0.0.1:{webhook.server_port}"))
    each = make_loop({"ratio": make_set("{{ 1 // (2 - index) }}")}, count=3, on_error="continue")
    execution = run_workflow(server.ana, make_workflow({"each": each}))
    assert (execution.status, execution.failed_iterations) == ("completed", 1)
    wait_until(lambda: webhook.accepted and not server.run_sql("SELECT 1 FROM outbox"))
    [notification] = webhook.accepted
    assert "ended with 1 failed iterations" in notification["text"]
