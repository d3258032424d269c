from functools import partial

from tests.support.server import get_api_error, make_unique_text

DEFINITION = "nodes: {it: {type: set, value: %d}}"


def test_expected_version_prevents_lost_update(ana):
    save = partial(ana.put_workflow, workflow_id=make_unique_text("flow"))
    assert save(DEFINITION % 1, expected_version=0).version == 1
    assert get_api_error(partial(save, expected_version=0), DEFINITION % 2) == (409, "version_conflict")
    assert [save(DEFINITION % 2, expected_version=1).version for _ in range(2)] == [2, 2]
    assert get_api_error(partial(save, expected_version=1), DEFINITION % 3) == (409, "version_conflict")
    assert save(DEFINITION % 3).version == 3


def test_built_in_workflow_is_version_one(server):
    user = server.get_user(make_unique_text("user"))
    built_in = user.workflow("demo-triage")
    assert get_api_error(user.delete_workflow, "demo-triage") == (409, "workflow_built_in")
    assert user.audit(action="workflow.deleted").items == []

    edited = user.put_workflow(DEFINITION % 1, workflow_id="demo-triage", expected_version=1)
    assert (built_in.built_in, edited.built_in, edited.version) == (True, False, 2)
    assert user.workflow("demo-triage", version=1).definition == built_in.definition
