"""Work that is split into time slices gives the same result as if it were done in one."""

import json

from tests.support.server import make_unique_text

TIMESTAMP = "2027-01-01T00:00:00Z"


def test_long_turn_survives_import_read_and_export(server):
    user, id = server.get_user(make_unique_text("user")), make_unique_text()

    def import_turn(step_count):
        steps = [{"at": TIMESTAMP, "text": f"Step {number}."} for number in range(step_count)]
        turn = {
            "source": "atif",
            "id": id,
            "prompt": "Count.",
            "startedAt": TIMESTAMP,
            "finishedAt": TIMESTAMP,
            "steps": steps,
        }
        return user.http.post("/v1/imports", json={"turns": [turn]}).json()["items"][0]

    results = [import_turn(step_count) for step_count in (398, 1200, 1200)]
    assert [result["outcome"] for result in results] == ["new", "replaced", "known"]
    path = f"/executions/{results[-1]['executionId']}"
    full_trace = user.http.get(f"{path}/trace", params={"limit": 5000}).json()
    first, second = (user.http.get(f"{path}/trace", params={"afterSeq": after_seq}).json() for after_seq in (0, 1000))
    assert full_trace["traceStatus"] == "complete"
    assert [event["seq"] for event in full_trace["events"]] == list(range(1, 1204))
    assert full_trace | {"noiseEventCount": 0} == second | {
        part: first[part] + second[part] for part in ("events", "rows")
    }

    exported = json.loads(user.export(results[-1]["executionId"]))
    assert (exported["events"], exported["rows"]) == (full_trace["events"], full_trace["rows"])
    assert len(exported["archives"][0]["steps"]) == 1200
