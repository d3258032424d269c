"""Runs the named workloads, and writes their figures to figures.json and docs/benchmarks.md."""

import argparse
import importlib
import inspect
import os
import platform
import subprocess
import sys

import msgspec
import psutil
import uvloop

from benchmarks import page
from benchmarks.harness import ROOT
from benchmarks.report import Report

# The modules of benchmarks.workloads, in the page's order.
WORKLOADS = [
    "turn",
    "spans",
    "steps",
    "start",
    "session",
    "storage",
    "batch",
    "live",
    "web",
    "agents",
    "changes",
    "breadth",
    "crowd",
    "isolation",
    "sweep",
    "postgres",
    "cluster",
    "scaling",
]
# Those whose `run` accepts `quick`.
QUICK_WORKLOADS = ["turn", "spans", "steps", "storage", "postgres", "cluster", "scaling"]
FIGURES = ROOT / "figures.json"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description="Measures Wakeline and its peers.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--dry-run", action="store_true", help="print the figures without updating the page")
    parser.add_argument("--quick", action="store_true", help="take fewer samples, of fewer peers; implies --dry-run")
    options = parser.parse_args()
    choices = QUICK_WORKLOADS if options.quick else WORKLOADS
    if unknown := [name for name in options.names if name not in choices]:
        parser.error(f"invalid workload {unknown[0]!r}; choose from {', '.join(choices)}")
    if len(options.names) == 1:
        report = run_workload(options.names[0], quick=options.quick)
        if not (options.dry_run or options.quick):
            publish_report(options.names[0], report)
        return
    # One process per workload, so that heaps are independent and one failure loses no other figures.
    command = [sys.executable, "-m", "benchmarks", *["--dry-run"] * options.dry_run, *["--quick"] * options.quick]
    if failed := [name for name in options.names or choices if subprocess.call([*command, name])]:
        sys.exit(f"These workloads failed, and keep their old figures: {', '.join(failed)}")


def run_workload(name: str, *, quick: bool) -> Report:
    workload = importlib.import_module(f"benchmarks.workloads.{name}")
    memory = psutil.virtual_memory().total / 2**30
    machine = f"{os.cpu_count()} cores and {memory:.0f} GiB, with Python {platform.python_version()}"
    report = Report(inspect.getdoc(workload) or "", machine)
    print(f"\n## {name}", flush=True)
    uvloop.run(workload.run(report, quick=True) if quick else workload.run(report))
    return report


def publish_report(name: str, report: Report) -> None:
    saved_reports = msgspec.json.decode(FIGURES.read_bytes(), type=dict[str, Report]) | {name: report}
    reports = {name: saved_reports[name] for name in WORKLOADS if name in saved_reports}
    FIGURES.write_bytes(msgspec.json.format(msgspec.json.encode(reports), indent=0) + b"\n")
    page.write_page(ROOT.parent / "docs", reports)


main()
