import pytest

from tests.executions.archives.test_retention import expire_execution


@pytest.mark.parametrize(("profile", "expected"), [("test", "Deploy with password=[REDACTED]"), ("strict", None)])
def test_preview_outlives_trace(server, ana, profile, expected):
    result = ana.run_turn("Deploy with password=Falcon6677", profile)
    assert ana.inspect(result.trace_id).preview == expected
    expire_execution(server, result, trace=True)
    server.run_sql(f"UPDATE commands SET preview = NULL WHERE id = '{result.execution_id}'")

    [listed] = ana.executions(session_id=result.session_id).items
    assert listed.preview == ana.inspect(result.trace_id).preview == ana.execution(result.trace_id).preview == expected
    session_preview = ana.session(result.session_id).preview
    assert (session_preview and session_preview.text) == expected
