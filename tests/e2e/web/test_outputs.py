"""Exact outputs are downloaded from a node's panel."""

import json

from tests.workflows.support import make_loop, make_set, make_workflow, run_workflow


def test_download_exact_loop_and_iteration_outputs(ana, page):
    body = {"text": make_set("{{ index ~ ' ' * 100000 }}")}
    execution_id = run_workflow(
        ana, make_workflow({"each": make_loop(body, "{{ nodes.text.value }}", count=2)})
    ).execution_id
    texts = [f"{index}{' ' * 100_000}" for index in range(2)]

    page.goto(f"/app/executions/{execution_id}?tab=graph&node=each.1")
    for path, expected in (("each.1", texts[1]), ("each", {"outputs": texts, "failed": []})):
        with page.expect_download() as download:
            page.get_by_role("link", name=f"Exact output of {path}", exact=True).click()
        assert json.loads(download.value.path().read_text()) == expected
