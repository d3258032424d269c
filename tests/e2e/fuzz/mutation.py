"""Strategies that mutate valid samples, which reach deeper into a parser than random bytes.

`FUZZ=50 pytest tests/e2e/fuzz` runs 50 times as many examples, with a new seed.
"""

import copy
import functools
import json
import os

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

SCALE = int(os.environ.get("FUZZ", "1"))

EDGE_CASE_TEXTS = [
    *(
        "",
        " ",
        "\n",
        "a\n",
        "\0",
        "a\0b",
        "\ud800",
        "\ufffe",
        "\x1b[2J",
        "\u2028",
        "密😀",
        "²",
        "٣",
        "İ",
        "%",
        "\\",
        "'",
    ),
    *(
        "..",
        "/",
        "a.b",
        "a:b",
        "~nobody-here",
        "-1",
        "1e999",
        "nan",
        "9" * 30,
        "9" * 5000,
        "x" * 300,
        "{",
        "[]",
        "null",
    ),
    *("[" * 300 + "]" * 300, '{"a": "\\ud800"}', '{"a": 1e999}', f'{{"a": {"9" * 30}}}', '[{"parts": [null, 1]}]'),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "1971-01-01", "8999-12-31T23:59:59Z", "0" * 32),
]
EDGE_CASE_NUMBERS = [
    0,
    -1,
    1,
    2**31,
    10**12,
    2**53,
    2**63,
    2**64,
    -(2**63) - 1,
    10**400,
    0.5,
    1e308,
    float("inf"),
    float("nan"),
]
_DEEP = [functools.reduce(lambda inner, _: [inner], range(depth), []) for depth in (50, 62, 70)]

edge_texts = st.sampled_from(EDGE_CASE_TEXTS) | st.text(max_size=8)
edge_values = st.one_of(
    edge_texts,
    st.sampled_from(EDGE_CASE_NUMBERS),
    st.sampled_from([None, True, False, [], {}, [None], [[]], [{}], {"": None}, *_DEEP]),
)


def build_fuzz_settings(count):
    return settings(
        max_examples=count * SCALE,
        derandomize=SCALE == 1,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def iterate_slots(container):
    """Yields the container and key of each value in a document."""
    for key in list(container) if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from iterate_slots(container[key])


@st.composite
def draw_mutation(draw, sample, values=edge_values, max_mutations=4):
    """Draws `sample` with some values replaced, moved, wrapped, repeated, renamed or removed."""
    document = copy.deepcopy(sample)
    # Hypothesis prefers the start of a range, but mutations should be spread uniformly.
    rng = draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, max_mutations))):
        if not (slots := list(iterate_slots(document))):
            break
        (container, key), (other, other_key) = rng.choices(slots, k=2)
        match rng.choice(["replace"] * 4 + ["extend", "extend", "graft", "wrap", "drop", "rename"]):
            case "extend" if isinstance(container[key], str):
                container[key] += draw(edge_texts)
            case "graft":
                container[key] = copy.deepcopy(other[other_key])
            case "wrap":
                container[key] = rng.choice(
                    [[container[key]], {"a": container[key]}, json.dumps(container[key], default=str)]
                )
            case "drop":
                del container[key]
            case "rename" if isinstance(container, dict):
                container[draw(edge_texts)] = container.pop(key)
            case "rename":
                container.insert(rng.randrange(len(container)), copy.deepcopy(container[key]))
            case _:
                container[key] = copy.deepcopy(draw(values))
    return document


@st.composite
def draw_splice(draw, sample, fragments):
    """Draws the text or bytes `sample` with some short ranges replaced by `fragments`."""
    rng = draw(st.randoms(use_true_random=True))
    for fragment in draw(st.lists(fragments, min_size=1, max_size=3)):
        index = rng.randint(0, len(sample))
        sample = sample[:index] + fragment + sample[index + rng.choice([0, 0, 1, 2, 8]) :]
    return sample
