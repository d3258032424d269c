import json
from typing import get_args

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.redaction.helpers import make_policy
from tests.support.secrets import PLANTED_SECRETS
from wakeline.core.events import Event, ExecutionEnded, RawEvent, ToolCalled
from wakeline.core.payload import Payload, TruncatedText
from wakeline.redaction.redactor import Redactor

REDACTOR = Redactor(["plum-tree-4411", "90210555"])
TOKEN = "ghp_" + "a1" * 18
DETERMINISTIC = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def test_clean_data_is_exact():
    value = {"command": "ls é", "input_tokens": 12, "flags": [True, None, 1.5]}
    assert REDACTOR.capture_payload(value, make_policy()) == Payload(value, len(msgspec.json.encode(value)))


@pytest.mark.parametrize(
    ("value", "masked"),
    [
        ({"input_tokens": 12, "access_token": "abc"}, {"input_tokens": 12, "access_token": "[REDACTED]"}),
        ({"a": [{"Password": 1234}]}, {"a": [{"Password": "[REDACTED]"}]}),
        ({"credentials": {"a": ["b"], "on": True}}, {"credentials": {"a": ["[REDACTED]"], "on": True}}),
        ({"value": "abc", "name": "DB_PASSWORD"}, {"value": "[REDACTED]", "name": "DB_PASSWORD"}),
        ([["Authorization", "abc"]], [["Authorization", "[REDACTED]"]]),
        (["login", "--password", "abc", "now"], ["login", "--password", "[REDACTED]", "now"]),
        ({TOKEN: 1, TOKEN + "b": 2}, {"[REDACTED]": 1, "[REDACTED] (1)": 2}),
        ({"Type": "SecureString", "Value": "abc"}, {"Type": "SecureString", "Value": "[REDACTED]"}),
        ({"value": {"a": "b"}, "sensitive": True}, {"value": {"a": "[REDACTED]"}, "sensitive": True}),
        ({"data": {"a": "YQ=="}, "kind": "Secret"}, {"data": {"a": "[REDACTED]"}, "kind": "Secret"}),
        ({"zip": 90210555}, {"zip": "[REDACTED]"}),
        ([float("nan"), "a\0\ud800"], ["nan", "a\ufffd\ufffd"]),
    ],
)
def test_masking_preserves_structure(value, masked):
    payload = REDACTOR.capture_payload(value, make_policy())
    assert (payload.value, payload.is_exact) == (masked, False)


@pytest.mark.parametrize(
    ("path", "old", "new", "masked"),
    [
        ("db.yaml", "changeme", "swordfish", ["[REDACTED]", "[REDACTED]"]),
        ("db.py", '"Qw8zLkP02mVx"\nPORT = 1', '"abc"\nPORT = 1', ['"[REDACTED]"\nPORT = 1'] * 2),
        (".env", "<your key>", "Qw8zLkP02mVx==", ["<your key>", "[REDACTED]"]),
        ("db.py", "connection", "load_v2(path)", None),
        ("db.yaml", "replicas: 2", "replicas: 3", None),
        ("package.json", "^9.0.0", "^9.1.0", None),
    ],
)
@pytest.mark.parametrize("names", [("path", "old_text", "new_text"), ("file_path", "old_string", "new_string")])
def test_edit_of_bare_value_is_masked(names, path, old, new, masked):
    payload = REDACTOR.capture_payload(dict(zip(names, (path, old, new), strict=True)), make_policy())
    assert (list(payload.value.values()), payload.masked) == ([path, *(masked or (old, new))], bool(masked))


@pytest.mark.parametrize(
    "planted",
    [planted for planted in PLANTED_SECRETS if planted.text.startswith('{"')],
    ids=lambda planted: planted.name,
)
def test_json_data_is_masked_like_json_text(planted):
    assert planted.secret not in repr(REDACTOR.capture_payload(json.loads(planted.text), make_policy()))


def test_strict_records_only_size():
    assert REDACTOR.capture_payload("héllo", make_policy("strict")) == Payload(size=6, withheld=True)
    assert REDACTOR.capture_payload(TruncatedText("a", "b", 99), make_policy("strict")) == Payload(
        size=99, withheld=True
    )


def test_diagnostic_masks_only_configured_secrets():
    payload = REDACTOR.capture_payload({"password": "abc", "note": "plum-tree-4411"}, make_policy("diagnostic"))
    assert payload.value == {"password": "abc", "note": "[REDACTED]"}


def test_truncation_counts_omitted_bytes():
    payload = REDACTOR.capture_payload("<" + "é" * 5000 + ">", make_policy(limit=100))
    head, marker, tail = payload.value.split("\n")
    assert (head[0], tail[-1], payload.size, payload.cut, payload.masked) == ("<", ">", 10_002, True, False)
    assert marker == f"[… {10_002 - len((head + tail).encode())} bytes left out …]"


def test_deeply_nested_data_is_stored():
    value = []
    for _ in range(100_000):
        value = [value]
    payload = REDACTOR.capture_payload(value, make_policy())
    assert not payload.is_exact
    assert b"nested too deep" in msgspec.json.encode(payload)


@pytest.mark.parametrize("planted", PLANTED_SECRETS, ids=lambda planted: planted.name)
def test_truncation_never_reveals_partial_secret(planted):
    filler = "Some output.\n" * 400
    start = planted.text.index(planted.secret)
    parts = {planted.secret[:8], planted.secret[-8:]}
    for offset in range(start, start + len(planted.secret), 3):
        text_ends = TruncatedText(filler + planted.text[:offset], planted.text[offset:] + "\n" + filler, 10**6)
        from_ends = REDACTOR.capture_payload(text_ends, make_policy())
        truncated = REDACTOR.capture_payload(
            f"{planted.text}\n{filler}{planted.text}", make_policy(limit=64 + 2 * offset)
        )
        assert (from_ends.size, from_ends.cut) == (10**6, True)
        assert "Some output." in from_ends.value
        assert not [part for part in parts if part in from_ends.value + truncated.value]


texts = st.text(st.characters() | st.sampled_from("\0\ud800"), max_size=60)
json_data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(texts | st.just("password"), inner, max_size=4),
    max_leaves=10,
)


@DETERMINISTIC
@given(json_data, st.sampled_from(["strict", "balanced", "diagnostic"]), st.integers(64, 300))
def test_payload_is_strict_json_within_limit(value, redaction, limit):
    payload = REDACTOR.capture_payload(value, make_policy(redaction, limit))
    encoded = msgspec.json.encode(payload.value)
    assert json.loads(encoded, parse_constant=pytest.fail) == payload.value
    assert b"\\u0000" not in encoded.replace(b"\\\\", b"")
    assert len(payload.value.encode() if isinstance(payload.value, str) else encoded) <= limit
    assert not payload.is_exact or payload.value == value


def test_event_payloads_are_masked_and_labels_truncated():
    raw_event = RawEvent(ToolCalled("k", 1, TOKEN, "n" * 9000, Payload({"password": "abc"})), 5, "node")
    redacted = REDACTOR.redact_event(raw_event, make_policy())
    assert (redacted.at, redacted.node, redacted.event.call_id) == (5, "node", "[REDACTED]")
    assert len(redacted.event.name) == 500
    assert redacted.event.arguments == Payload({"password": "[REDACTED]"}, 18, masked=True)
    assert REDACTOR.redact_event(RawEvent(ExecutionEnded("completed"), 5), make_policy()).event.error is None


@pytest.mark.parametrize("event_class", get_args(Event))
def test_all_event_payloads_are_masked(event_class):
    fields = msgspec.structs.fields(event_class)
    values = {field.name: Payload(TOKEN) if "Payload" in str(field.type) else "word" for field in fields}
    assert TOKEN not in repr(REDACTOR.redact_event(RawEvent(event_class(**values), 5), make_policy()))
