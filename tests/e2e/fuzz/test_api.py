"""Schemathesis on every route of the OpenAPI document."""

import random

import pytest
import schemathesis
from hypothesis import given
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.e2e.fuzz.mutation import EDGE_CASE_NUMBERS, EDGE_CASE_TEXTS, build_fuzz_settings
from tests.ingest.otlp.builders import generate_trace_id, make_span, post_spans
from tests.support.model import call
from tests.support.server import make_unique_text
from tests.workflows.support import make_loop, make_set, make_workflow, run_workflow

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
HARMLESS = make_workflow({"each": make_loop({"a": make_set("{{ item }}")}, count=2)}, anything=None)
SENDABLE = [text for text in EDGE_CASE_TEXTS if text != "\ud800"]


def create_records(user, model):
    """Creates records, and returns their ids by the name of the parameter or field that takes them."""
    model.on(prompt := make_unique_text(), call("list_files"))
    turn, flow, waiting = (
        user.run_turn(make_unique_text()),
        run_workflow(user, HARMLESS),
        user.start(prompt, "always_ask"),
    )
    post_spans(user, make_span(spans := generate_trace_id(), 1), final=True)
    user.put_workflow(HARMLESS, workflow_id="kept")
    traces = [flow.trace_id, turn.trace_id, waiting, spans]
    return {
        **dict.fromkeys(("id", "trace_id"), traces),
        **dict.fromkeys(("session_id", "sessionId"), (turn.session_id,)),
        **dict.fromkeys(("workflow_id", "workflowId"), ("kept",)),
        **dict.fromkeys(("command_id", "commandId"), (turn.execution_id,)),
        "run_id": [turn.agent_run.run_id],
        "ref": [turn.archive_ref],
        "requestId": [user.wait_for_approvals(waiting)[0].request_id],
        "providerProfile": ["test"],
        "workspace": ["default"],
        "owner": [user.name],
        "cid": ["each"],
        "index": [0, 1],
    }


def adapt_case(case, ids, rng):
    """Replaces most ids with existing ones, to avoid a 404, and a few values with edge cases."""
    for part in (case.path_parameters, case.query, case.body):
        for name in list(part) if isinstance(part, dict) else ():
            if name in ids and rng.random() < 0.8:
                part[name] = rng.choice(ids[name])
            elif rng.random() < 0.15:
                edge_value = rng.choice(SENDABLE + EDGE_CASE_NUMBERS[:-2])
                in_path = part is case.path_parameters
                part[name] = "".join(f"%{byte:02X}" for byte in f"a{edge_value}".encode()) if in_path else edge_value
    if case.query and "wait" in case.query:
        case.query["wait"] = rng.choice([0, 0.01, -1, "nan"])
    # A generated definition is only ever checked. None is stored or run, so none can name a host or a command.
    if isinstance(case.body, dict) and "definition" in case.body and case.path != "/v1/workflow-check":
        case.body["definition"] = HARMLESS


def fuzz_operation(operation, user, ids):
    # Hypothesis derives one seed for all operations from the source of `check_case`, which would correlate them.
    statuses, rng = set(), random.Random(operation.label)
    cases = st.one_of(*(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode))

    @build_fuzz_settings(4)
    @given(cases)
    def check_case(case):
        adapt_case(case, ids, rng)
        response = case.call(headers={"Authorization": f"Bearer {user.key}"}, allow_redirects=False)
        statuses.add(response.status_code)
        case.validate_response(response, checks=CHECKS)

    check_case()
    return statuses


def test_responses_match_openapi_document(target, model, subtests):
    ids = create_records(target.ana, model)
    schema = schemathesis.openapi.from_url(f"{target.url}/openapi.json")
    schema.config.generation.update(with_security_parameters=False)
    operations = sorted((item.ok() for item in schema.get_all_operations()), key=lambda item: item.method == "delete")
    success_count = 0
    for operation in operations:
        with subtests.test(operation.label):
            success_count += (
                min(fuzz_operation(operation, target.admin if operation.path == "/metrics" else target.ana, ids)) < 300
            )
    print(f"{success_count} of {len(operations)} routes gave a 2xx")
    assert success_count > len(operations) / 2


@pytest.mark.parametrize("ref", ["a" * 32 + "%0A", "a%0Ab", "%0A", "a%2Fb"])
def test_malformed_archive_ref_returns_400(target, ref):
    response = target.ana.http.get(f"/executions/archives/{ref}")
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_archive_ref")
