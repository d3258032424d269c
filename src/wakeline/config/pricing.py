"""Computes the cost of a model response, from a profile's `price` or the `genai-prices` library."""

import functools
import re
from collections.abc import Callable

from wakeline.core.events import Usage

Pricer = Callable[[Usage], float]

_CLAUDE_ALIAS = re.compile(r"(default|best|fable|opus|opusplan|sonnet|haiku)(\[1m])?")


def is_model_alias(agent: str, model: str) -> bool:
    """Whether the code agent resolves `model` to a real model when it starts, so that only then is its price known."""
    if agent == "claude":
        return not model or bool(_CLAUDE_ALIAS.fullmatch(model))
    return agent == "codex" and not model


def create_pricer(input: float, output: float, cache_read: float | None, cache_write: float | None) -> Pricer:
    """Returns a pricer for rates in US dollars per million tokens. A missing cache rate defaults to `input`."""

    def compute_cost(usage: Usage) -> float:
        read_adjustment = 0 if cache_read is None else usage.cache_read_tokens * (cache_read - input)
        write_adjustment = 0 if cache_write is None else usage.cache_write_tokens * (cache_write - input)
        return (usage.input_tokens * input + read_adjustment + write_adjustment + usage.output_tokens * output) / 1e6

    return compute_cost


@functools.lru_cache(maxsize=1024)
def find_listed_pricer(provider: str, model: str) -> Pricer | None:
    """Returns a pricer for the model's listed price, or None. The first call is slow, since it loads the list."""
    import genai_prices

    def compute_cost(usage: Usage) -> float:
        # Some providers exclude cached tokens from the input count, which the library would reject.
        cached_tokens = usage.cache_read_tokens + usage.cache_write_tokens
        tokens = genai_prices.Usage(
            input_tokens=max(usage.input_tokens, cached_tokens),
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        return float(genai_prices.calc_price(tokens, model, provider_id=provider).total_price)

    try:
        compute_cost(Usage())
    except LookupError:
        return None
    return compute_cost
