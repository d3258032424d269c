"""Token counts for a response whose provider reported none, so that it still counts toward budgets."""

import math

from wakeline.core.events import Usage

# English prose averages about four bytes a token, and code fewer. A budget is safer with an overestimate.
BYTES_PER_TOKEN = 3


def estimate_missing_usage(reported: Usage, request_bytes: int, generated_bytes: int) -> Usage:
    """Estimates whichever of the input and the output `reported` lacks. The other is zero in the result."""
    return Usage(
        0 if reported.input_tokens else math.ceil(request_bytes / BYTES_PER_TOKEN),
        0 if reported.output_tokens else math.ceil(generated_bytes / BYTES_PER_TOKEN),
    )
