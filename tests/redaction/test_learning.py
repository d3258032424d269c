import base64
import contextvars
import logging
import random
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.redaction.helpers import make_policy
from wakeline.core.payload import TruncatedText
from wakeline.redaction.learning import MAX_TOTAL_BYTES, MAX_VALUE_COUNT, LearnedSecrets
from wakeline.redaction.logs import MaskingFormatter, current_learned_secrets
from wakeline.redaction.redactor import Redactor

REDACTOR = Redactor([])


def create_redactor(*payloads):
    redactor = REDACTOR.with_learning(LearnedSecrets())
    for payload in payloads:
        redactor.capture_payload(payload, make_policy())
    return redactor


@pytest.mark.parametrize(
    "value", ["Falcon6677", "sunflowerfield", "winter.garden", "hunter2", "90210555", "пароль密码"]
)
@pytest.mark.parametrize("template", ["export PASSWORD=§", "postgres://app:§@db/app", "user,password\nana,§"])
def test_masked_value_stays_masked(template, value):
    assert create_redactor(template.replace("§", value)).mask_text(f"It is {value}.") == "It is [REDACTED]."
    assert REDACTOR.mask_text(f"It is {value}.") == f"It is {value}."


def test_value_is_masked_earlier_in_same_payload():
    payload = create_redactor().capture_payload(
        {"stdout": "Falcon6677", "env": {"password": "Falcon6677"}}, make_policy()
    )
    assert payload.value == {"stdout": "[REDACTED]", "env": {"password": "[REDACTED]"}}


def test_encoded_and_colored_forms_are_masked():
    redactor, value = create_redactor("postgres://app:Fal%40con6677@db/app"), "Fal@con6677"
    for form in (value, quote(value), "Fal@\x1b[31mcon6677"):
        assert redactor.mask_text(f"<{form}>") == "<[REDACTED]>"
    assert redactor.mask_text(base64.b64encode(f"{value}!".encode()).decode()).startswith("[REDACTED]")


def test_errors_truncated_text_and_logs_are_masked():
    redactor = REDACTOR.with_learning(learned := LearnedSecrets(["Falcon6677"]))
    assert redactor.redact_failure("failed", "bad Falcon6677", "balanced").message == "bad [REDACTED]"
    assert (
        "Falcon"
        not in redactor.capture_payload(
            TruncatedText("Falcon6677 " * 900, " Falcon6677" * 900, 10**6), make_policy()
        ).value
    )
    context = contextvars.Context()
    context.run(current_learned_secrets.set, learned)
    record = logging.LogRecord("app", logging.ERROR, "", 1, "bad %s", ("Falcon6677",), None)
    assert context.run(MaskingFormatter(REDACTOR).format, record) == "bad [REDACTED]"


@pytest.mark.parametrize(
    "value", ["1234", "admin", "secret", "postgres", "changeme", "your_api_key", "production", "aaaaaaaa", "sha256"]
)
def test_short_or_common_value_is_not_learned(value):
    assert create_redactor({"password": value}).mask_text(f"use {value} here") == f"use {value} here"


def test_account_names_and_regions_are_not_learned():
    record = {"credentials": {"username": "shopkeeper", "region": "us-east-1", "pin": "Falcon6677"}}
    redactor = create_redactor(record, "DB_USER=bookstore\nDB_PASSWORD=bookstore")
    assert (
        redactor.mask_text("shopkeeper us-east-1 bookstore Falcon6677") == "shopkeeper us-east-1 bookstore [REDACTED]"
    )


def test_variable_name_is_not_learned():
    masked = create_redactor().mask_text("nextchar = read()\nSECRET = nextchar\n")
    assert masked == "nextchar = read()\nSECRET = [REDACTED]\n"


def test_word_is_not_masked_inside_longer_word():
    masked = create_redactor({"password": "sunflower"}).mask_text(r"sunflowers a\nsunflower")
    assert masked == r"sunflowers a\n[REDACTED]"


def test_set_is_bounded_and_survives_large_payload():
    redactor = REDACTOR.with_learning(learned := LearnedSecrets(["Falcon6677"]))
    redactor.capture_payload({"passwords": [f"walrus-{index}" for index in range(2000)]}, make_policy())
    assert redactor.mask_text("Falcon6677") == "[REDACTED]"
    for batch in range(6):
        redactor.capture_payload({"passwords": [f"plum-{batch}-{index}" for index in range(120)]}, make_policy())
    assert len(learned.values) <= MAX_VALUE_COUNT
    assert redactor.mask_text("plum-5-119") == "[REDACTED]"
    for batch in range(6):
        redactor.capture_payload(
            {"passwords": [f"{batch}-{index} " + "plum " * 190 for index in range(15)]}, make_policy()
        )
    assert sum(map(len, learned.values)) <= MAX_TOTAL_BYTES


def test_stream_learns_only_complete_values():
    stream = REDACTOR.with_learning(learned := LearnedSecrets()).create_stream_masker()
    streamed = "".join(map(stream.mask_chunk, "PASSWORD=Falcon6677\nUse Falcon6677.")) + stream.flush()
    assert (streamed, learned.values) == ("PASSWORD=[REDACTED]\nUse [REDACTED].", ["Falcon6677"])


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(
    st.lists(st.sampled_from(["Falcon6677", "Falcon", "sunflower", "plum tree 44", "plum ", "\\n", *"s \n.é"])),
    st.integers(1, 12),
)
def test_chunking_does_not_change_result(pieces, chunk_size):
    redactor = REDACTOR.with_learning(LearnedSecrets(["Falcon6677", "sunflower", "plum tree 44"]))
    text, stream = "".join(pieces), redactor.create_stream_masker()
    chunks = [stream.mask_chunk(text[offset : offset + chunk_size]) for offset in range(0, len(text), chunk_size)]
    assert "".join(chunks) + stream.flush() == redactor.mask_text(text)


def test_learning_invalidates_clean_text_cache():
    redactor = REDACTOR.with_learning(LearnedSecrets(["Osprey5521"]))
    fields = {"Falcon6677": "Falcon6677", "long": "word " * 50 + "Falcon6677"}
    assert redactor.capture_payload(fields, make_policy()).value == fields
    assert "Falcon" not in str(
        redactor.with_inputs({"password": "Falcon6677"}).capture_payload(fields, make_policy()).value
    )
    redactor.mask_text("PASSWORD=Falcon6677")
    assert "Falcon" not in str(redactor.capture_payload(fields, make_policy()).value)


def test_long_non_ascii_values_compile():
    generator = random.Random(1)
    values = ["".join(generator.choices("абвгдежз/ ", k=500)) for _ in range(64)]
    assert REDACTOR.with_learning(LearnedSecrets(values)).mask_text(f"<{values[-1]}>") == "<[REDACTED]>"
