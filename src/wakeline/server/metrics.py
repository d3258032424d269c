"""Figures for Prometheus. They come from the ledger, so every server gives the same, and a restart resets none."""

from collections.abc import Callable, Iterator

from prometheus_client import PROCESS_COLLECTOR, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from wakeline.api_models.reports import UsageRow
from wakeline.db.sql import Transaction
from wakeline.storage import gauges, usage

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_COUNTERS: dict[str, tuple[str, Callable[[UsageRow], float]]] = {
    "executions": ("Executions that have ended.", lambda line: line.executions),
    "failures": ("Executions that ended failed or blocked.", lambda line: line.failures),
    "execution_seconds": (
        "Time from start to end, of executions that have ended.",
        lambda line: line.duration_ms / 1000,
    ),
    "input_tokens": ("Tokens sent to models.", lambda line: line.input_tokens),
    "output_tokens": ("Tokens that models wrote.", lambda line: line.output_tokens),
    "cost_usd": ("The cost of the responses that had a price.", lambda line: line.priced_usd),
    "unpriced_responses": ("Responses that had no price.", lambda line: line.unpriced_responses),
}


class _MetricsCollector:
    def __init__(self, tx: Transaction) -> None:
        self._tx = tx

    def collect(self) -> Iterator[Metric]:
        by_profile = usage.report(self._tx, "profile", None)
        for name, (meaning, figure) in _COUNTERS.items():
            counter = CounterMetricFamily(f"wakeline_{name}", meaning, labels=["profile"])
            for line in by_profile:
                counter.add_metric([line.key], figure(line))
            yield counter
        for name, meaning, label, values in (
            ("unfinished", "Executions that have not ended.", "status", gauges.unfinished_by_status(self._tx)),
            ("backlog", "Open approvals; pending archives, exports, notifications.", "of", gauges.backlogs(self._tx)),
        ):
            gauge = GaugeMetricFamily(f"wakeline_{name}", meaning, labels=[label])
            for key, value in values.items():
                gauge.add_metric([key], value)
            yield gauge
        yield from PROCESS_COLLECTOR.collect()


def render_metrics(tx: Transaction) -> bytes:
    return generate_latest(_MetricsCollector(tx))
