"""Renders docs/benchmarks.md and its chart."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

from benchmarks.report import Comparison, Report, Table, format_cell, format_row

CHART = "images/benchmarks.svg"
INTRODUCTION = """# Benchmarks

<!-- not run: it installs the peers, and takes about half an hour -->
```sh
scripts/benchmark               # every workload; it rewrites this page and its chart
scripts/benchmark turn spans    # only these, keeping the other figures
scripts/benchmark turn --quick  # a short run that only prints its figures
```

Each workload starts real servers on loopback. Wakeline has its default settings, so all data is durable, redacted,
archived and searchable. Only the model is scripted. It has no latency unless a section says otherwise, so the figures
are the servers' cost. Each peer is installed at the version in `benchmarks/peers`, with telemetry off, and is measured
in the same run as Wakeline. The clients and the model share the cores with the server. Ratios carry over to another
machine better than times do, and a difference under 15% is noise.
"""


def write_page(docs_directory: Path, reports: Mapping[str, Report]) -> None:
    comparisons = [comparison for report in reports.values() for comparison in report.comparisons]
    (docs_directory / CHART).write_text(_render_chart(comparisons))
    (docs_directory / "benchmarks.md").write_text("\n".join(_render_paragraphs(reports, comparisons)))


def _render_paragraphs(reports: Mapping[str, Report], comparisons: Sequence[Comparison]) -> Iterator[str]:
    machines = dict.fromkeys(report.machine for report in reports.values())
    yield INTRODUCTION
    if len(machines) == 1:
        yield f"Measured on {next(iter(machines))}.\n"
    yield f"## Comparison with peers\n\n![Wakeline's lead over a peer, by measure, as in the table below]({CHART})\n"
    columns = ["Measure", "Wakeline", "Peer", "Peer's value", "Lead", "Goal"]
    yield _render_table(Table(columns, [*map(_format_comparison, comparisons)]))
    for name, report in reports.items():
        yield f"## {name}\n\n{report.method}\n"
        if len(machines) > 1:
            yield f"Measured on {report.machine}.\n"
        yield from map(_render_table, report.tables)


def _format_comparison(comparison: Comparison) -> list[str]:
    wakeline, peer = (f"{format_cell(n)} {comparison.unit}" for n in (comparison.wakeline_value, comparison.peer_value))
    goal = f"{comparison.goal:g}x" + ("" if comparison.lead >= comparison.goal else ", missed")
    return [comparison.measure, wakeline, comparison.peer, peer, f"{comparison.lead:.1f}x", goal]


def _render_table(table: Table) -> str:
    return "\n".join([format_row(table.columns), "|---" * len(table.columns) + "|", *map(format_row, table.rows), ""])


def _render_chart(comparisons: Sequence[Comparison]) -> str:
    """Returns an SVG with a bar for each comparison's lead and a tick at its goal."""
    left, width, step = 400, 400, 30
    scale = width / math.ceil(max((max(item.lead, item.goal) for item in comparisons), default=1))
    height = step * len(comparisons) + 44

    def render_bar(index: int, comparison: Comparison) -> Iterable[str]:
        top, end, goal = 36 + index * step, left + comparison.lead * scale, left + comparison.goal * scale
        label = escape(f"{comparison.measure} ({comparison.peer})")
        yield f'<text x="{left - 10}" y="{top + 14}" text-anchor="end">{label}</text>'
        yield f'<rect x="{left}" y="{top}" width="{end - left:.0f}" height="20" rx="2" fill="#4a90d9"/>'
        yield f'<path d="M{goal:.0f} {top - 3}v26" stroke="#1c2430" stroke-width="2"/>'
        yield f'<text x="{max(end, goal) + 8:.0f}" y="{top + 14}" font-weight="bold">{comparison.lead:.1f}x</text>'

    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {left + width + 70} {height}" '
            'font-family="sans-serif" font-size="12" fill="#1c2430">',
            '<rect width="100%" height="100%" fill="#fff"/>',
            f'<text x="{left}" y="20" font-weight="bold">Times better than the peer. A tick marks the goal.</text>',
            *(element for index, comparison in enumerate(comparisons) for element in render_bar(index, comparison)),
            "</svg>\n",
        ]
    )
