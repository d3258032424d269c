import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.redaction.helpers import make_policy
from tests.support.secrets import PLANTED_SECRETS
from wakeline.redaction.redactor import Redactor

REDACTOR = Redactor(["plum tree\n4411", "lime"])
DETERMINISTIC = settings(derandomize=True, database=None, deadline=None, max_examples=300)

planted_texts = st.sampled_from([planted.text for planted in PLANTED_SECRETS])
fragments = st.sampled_from(["password", "token", "plum tree\n4411", "lime", "Bearer ", "\\n", *"=:\"' \n&,é密\0a1"])
color_codes = st.sampled_from(["\x1b[31m", "\x1b[K", "\\u001b[m", "\x1b", "\x1b[3", "pass", "word"])


def mask_in_chunks(text, chunk_size, redaction="balanced"):
    stream = REDACTOR.create_stream_masker(redaction)
    return [
        *(stream.mask_chunk(text[offset : offset + chunk_size]) for offset in range(0, len(text), chunk_size)),
        stream.flush(),
    ]


@pytest.mark.parametrize("planted", PLANTED_SECRETS, ids=lambda planted: planted.name)
def test_small_chunks_are_masked_like_whole_text(planted):
    for chunk_size in (1, 3):
        assert "".join(mask_in_chunks(planted.text, chunk_size)) == REDACTOR.mask_text(planted.text)


@DETERMINISTIC
@given(
    st.lists(planted_texts | fragments | color_codes, max_size=14).map("".join),
    st.integers(1, 40),
    st.sampled_from(["balanced", "diagnostic"]),
)
def test_chunking_does_not_change_result(text, chunk_size, redaction):
    assert (
        "".join(mask_in_chunks(text, chunk_size, redaction))
        == REDACTOR.capture_payload(text, make_policy(redaction)).value
    )


@DETERMINISTIC
@given(st.lists(planted_texts, max_size=5).map("\n\n".join))
def test_masking_is_idempotent(text):
    masked = REDACTOR.mask_text(text)
    assert REDACTOR.mask_text(masked) == masked


def test_large_chunks_are_masked_like_whole_text():
    text = "\n\n".join(f"{'Some words. ' * 40}\n{planted.text}" for planted in PLANTED_SECRETS[:60])
    for chunk_size in range(5000, 5400, 37):
        assert "".join(mask_in_chunks(text, chunk_size)) == REDACTOR.mask_text(text)


def test_prose_is_released_word_by_word():
    stream = REDACTOR.create_stream_masker("balanced")
    words = ["We ", "found ", "three ", "bugs, ", "all ", "fixed.\n", "你好", "世界"]
    assert [stream.mask_chunk(word) for word in words] == words
