from hypothesis import given, settings
from hypothesis import strategies as st

from wakeline.core.payload import TruncatedText
from wakeline.redaction.truncation import HeadTailBuffer, truncate_text

DETERMINISTIC = settings(derandomize=True, database=None, deadline=None)


def test_truncation_keeps_ends_and_size():
    assert truncate_text("a" * 50 + "é" * 50, 32) == "aaa\n[… cut from 150 bytes …]\nééé"
    assert truncate_text(TruncatedText("head", "tail", 999), 100) == "head\n[… cut from 999 bytes …]\ntail"


@DETERMINISTIC
@given(st.text(max_size=200), st.integers(0, 120))
def test_truncation_respects_limit(text, limit):
    assert len(truncate_text(text, limit)) <= limit
    assert len(truncate_text(TruncatedText(text, text, 10**9), limit)) <= limit
    assert (truncate_text(text, limit) == text) == (len(text) <= limit)


@DETERMINISTIC
@given(st.lists(st.binary(max_size=30), max_size=8), st.integers(1, 20))
def test_buffer_keeps_whole_data_or_both_ends(chunks, bytes_per_end):
    buffer = HeadTailBuffer(bytes_per_end)
    for chunk in chunks:
        buffer.append(chunk)
    data = b"".join(chunks)
    whole, head, tail = (part.decode(errors="replace") for part in (data, data[:bytes_per_end], data[-bytes_per_end:]))
    assert buffer.get_content() == (whole if len(data) <= 2 * bytes_per_end else TruncatedText(head, tail, len(data)))
