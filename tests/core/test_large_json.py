"""The chunked codec and sort give the same results as the single calls that they replace."""

import json
import random

import msgspec
import pytest

from wakeline.core import large_json
from wakeline.core.cpu_queue import sort_in_batches

SCALARS = [None, True, False, 0, -7, 2**70, 1.5e300, "", "a,b", '"],}{:', "\\", '\\\\"', "é\n😀"]


def make_value(rng, depth):
    if not depth or rng.random() < 0.3:
        return rng.choice(SCALARS)
    children = [make_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return children if rng.random() < 0.5 else {f"{rng.choice(SCALARS)}{index}": v for index, v in enumerate(children)}


def make_document(seed):
    rng = random.Random(seed)
    deep = make_value(rng, 2)
    for _ in range(30):
        deep = [1, {"key": deep, "empty": []}]
    parts = [
        [make_value(rng, 3) for _ in range(15_000)],
        {str(rng.random()): make_value(rng, 2) for _ in range(5_000)},
        'x\\"' * rng.randrange(200_000, 210_000),
        [deep] * 5,
        {"k" * 70_000: {}},
        *SCALARS,
    ]
    rng.shuffle(parts)
    return parts if seed % 2 else {f"part{rng.random()}": part for part in parts}


@pytest.mark.parametrize("seed", range(4))
def test_codec_matches_msgspec(seed):
    document = make_document(seed)
    data = msgspec.json.encode(document)
    assert large_json.encode(document) == data
    assert large_json.encode(document, sort_keys=True) == msgspec.json.encode(document, order="sorted")
    for text in (data, f" {json.dumps(document, indent=1, separators=(' , ', ' : '))}\n".encode()):
        assert msgspec.json.encode(large_json.decode(text)) == data


@pytest.mark.parametrize("ending", [b"", b"]", b"1]]", b"NaN]", b'"\\ud800"]', b'"\xff"]', b"1e999]", b"{1:2}]"])
def test_invalid_json_is_rejected(ending):
    with pytest.raises((msgspec.DecodeError, UnicodeDecodeError)):
        large_json.decode(b"[" + b'"item",' * 100_000 + ending)


def test_encoding_stops_at_size_limit():
    value = ["x" * 1_000_000] * 100_000
    with pytest.raises(large_json.SizeLimitExceeded):
        large_json.encode(value, max_bytes=3_000_000)
    assert large_json.encode([1, 2], max_bytes=5) == b"[1,2]"


@pytest.mark.parametrize("reverse", [False, True])
def test_sorting_in_batches_is_stable(reverse):
    rng = random.Random(0)
    rows = [(rng.randrange(50), index) for index in range(25_000)]
    expected = sorted(rows, key=lambda row: row[0], reverse=reverse)
    assert sort_in_batches(rows, key=lambda row: row[0], reverse=reverse) == expected
