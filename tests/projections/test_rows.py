from wakeline.core import events as e
from wakeline.core.payload import Payload
from wakeline.projections.rows import build_rows, build_unlisted_rows, find_unopened_pairs

TURN_EVENTS = [
    e.StoredEvent(event, at=1000 * seq, seq=seq, execution_id="cmd_1")
    for seq, event in enumerate(
        [
            e.ExecutionRequested("turn", Payload("Count the lines")),
            e.AttemptStarted(1, "rnr_1"),
            e.AgentReady("builtin", "openai", "gpt-5", sandboxed=True),
            e.ModelResponded(1, 5, e.Usage()),
            e.ToolCalled("1.1", 1, "same", "shell", Payload({"command": "wc -l a"})),
            e.ToolCalled("1.2", 1, "same", "read_file", Payload({"path": "b"})),
            e.ToolFinished("1.2", "read_file", "failure", 2, Payload("No such file")),
            e.ToolFinished("1.1", "shell", "success", 9, Payload("3 a", cut=True)),
            e.LogMessage("INFO", "Boilerplate"),
            e.ModelResponded(2, 5, e.Usage(), Payload("It has **3** lines.")),
            e.ExecutionEnded("completed"),
        ],
        1,
    )
]


def test_turn_yields_rows_and_noise_count():
    rows, noise_count = build_rows(TURN_EVENTS)
    assert [(row.seq, row.kind, row.title, row.body, row.body_format, row.tone) for row in rows] == [
        (1, "request", "Request", "Count the lines", "text", "neutral"),
        (3, "setup", "openai gpt-5", "builtin agent, in a sandbox", "text", "neutral"),
        (5, "tool", "shell: wc -l a", "3 a", "text", "success"),
        (6, "tool", "read_file: b", "No such file", "text", "danger"),
        (10, "assistant", "Assistant", "It has **3** lines.", "markdown", "neutral"),
        (11, "terminal", "Completed", "", "text", "success"),
    ]
    assert (noise_count, rows[2].marks) == (3, ["cut"])
    assert [(row.seq, row.kind, row.duration_ms) for row in build_unlisted_rows(TURN_EVENTS)] == [(4, "assistant", 5)]


def test_rows_are_independent_of_page_boundaries():
    for page_size in range(len(TURN_EVENTS)):
        head, tail = TURN_EVENTS[:page_size], TURN_EVENTS[page_size:]
        opening_events = [
            stored
            for stored in head
            if isinstance(stored.event, e.ToolCalled) and stored.event.key in find_unopened_pairs(tail)
        ]
        first, second = build_rows(head), build_rows(tail, opening_events)
        merged = {row.row_id: row for row in first.rows + second.rows}
        assert (list(merged.values()), first.noise_count + second.noise_count) == build_rows(TURN_EVENTS)


def test_blocked_turn_has_blocker_row():
    ended = e.StoredEvent(
        e.ExecutionEnded("blocked", "credential_missing", Payload("Set KEY.")), 0, seq=1, execution_id="cmd_1"
    )
    assert [(row.kind, row.body) for row in build_rows([ended]).rows] == [("blocker", "Set KEY."), ("terminal", "")]
