"""The results of `benchmarks.gpu`, as JSON and as Markdown."""

import collections
import re
from collections.abc import Sequence
from typing import Any

from benchmarks import harness
from benchmarks.scheduler import Job

_PROFILE_ROW_COUNT = 20
_NOTE = (
    "Each ratio is to the fastest peer without approximations. Compile times were taken while "
    "other contenders compiled, and include pauses for their timings."
)


def summarize_tests(log: str, exit_code: int | None) -> dict[str, Any]:
    """From the output of `pytest -v`, which is complete up to the last finished test."""
    outcomes = re.findall(r"^\[gw\d+\] \[ *\d+%\] ([A-Z]+) (.*?) *$", log, re.MULTILINE)
    return {
        "exit_code": exit_code,
        "counts": dict(collections.Counter(outcome.lower() for outcome, _ in outcomes)),
        "failures": [name for outcome, name in outcomes if outcome in ("FAILED", "ERROR")],
    }


def compute_ratios(results: harness.Results) -> dict[str, dict[str, Any]]:
    """For each of our contenders, the fastest exact peer and the ratio of their rates."""
    rates = {name: result["rate"] for name, result in results.items() if "rate" in result}
    ours = [name for name in rates if name.startswith(harness.OURS)]
    peers = [name for name in rates if name not in ours and not name.endswith("+fast")]
    peer = max(peers, key=rates.__getitem__, default=None)
    return {name: {"peer": peer, "ratio": peer and rates[name] / rates[peer]} for name in ours}


def list_failures(jobs: Sequence[Job]) -> list[str]:
    return [
        f"{job.name}, {name}{label}: {_get_exception_line(result[key])}"
        for job in jobs
        for name, result in job.results.items()
        for key, label in (("error", ""), ("profile_error", ", profile"))
        if key in result
    ]


def _get_exception_line(error: str) -> str:
    """A traceback can end with advice, after the exception."""
    lines = re.findall(r"^[\w.]+(?:Error|Exception|Failed)\b.*", error, re.MULTILINE)
    return (lines or error.splitlines())[-1][:300]


def build_results(
    jobs: Sequence[Job], tests: dict[str, Any] | None, elapsed_seconds: float
) -> dict[str, Any]:
    return {
        "elapsed_seconds": elapsed_seconds,
        "tests": tests,
        "failures": list_failures(jobs),
        "ratios": {job.name: compute_ratios(job.results) for job in jobs},
        "benchmarks": {job.name: job.results for job in jobs},
    }


def format_summary(jobs: Sequence[Job], tests: dict[str, Any] | None) -> str:
    rows = []
    for job in jobs:
        for name, comparison in compute_ratios(job.results).items():
            result, cells = job.results[name], ["none", "", ""]
            if peer := comparison["peer"]:
                platform = job.results[peer]["metadata"]["platform"]
                milliseconds = _format_milliseconds(job.results[peer])
                cells = [f"{peer} ({platform})", milliseconds, f"{comparison['ratio']:.2f}×"]
            wait = result.get("input_wait_fraction")
            ours = [f"{name} ({result['metadata']['platform']})", _format_milliseconds(result)]
            rows.append([job.name, *ours, *cells, "" if wait is None else f"{wait:.1%}"])
    header = ["benchmark", "ours", "ms", "peer", "ms", "ours is", "input wait"]
    sections = [harness.format_markdown_table(header, rows), _NOTE]
    failures = list_failures(jobs)
    if tests:
        counts = ", ".join(f"{count} {outcome}" for outcome, count in tests["counts"].items())
        status = "unfinished" if tests["exit_code"] is None else f"exit code {tests['exit_code']}"
        sections.append(f"Tests: {counts or 'none have run'} ({status}).")
        failures += tests["failures"]
    if failures:
        sections += ["Failed or unfinished:", "\n".join(f"- {x}" for x in failures)]
    return "\n\n".join(sections)


def format_report(jobs: Sequence[Job], tests: dict[str, Any] | None) -> str:
    sections = ["# Benchmarks", format_summary(jobs, tests)]
    for job in jobs:
        if any("rate" in result for result in job.results.values()):
            table = harness.format_table(job.results, job.benchmark.item_name)
            metadata = "\n".join(f"    {line}" for line in harness.format_metadata(job.results))
            sections += [f"## {job.name}", table, metadata]
        for name, result in job.results.items():
            if result.get("profile"):
                sections += [f"### Profile of {name}", format_profile(result["profile"])]
    return "\n\n".join(sections) + "\n"


def format_profile(kernels: Sequence[dict[str, Any]]) -> str:
    """Per step. Kernels whose names differ only in a numeric suffix share a row."""
    groups = collections.defaultdict(list)
    for kernel in kernels:
        groups["total"].append(kernel)
        groups[re.sub(r"([._]+\d+)+$", "", kernel["name"])[:90]].append(kernel)
    totals = [
        (sum(x["seconds"] for x in group), sum(x["count"] for x in group), name)
        for name, group in groups.items()
    ]
    rows = [
        [name, f"{seconds * 1e6:,.1f}", f"{count:.1f}"]
        for seconds, count, name in sorted(totals, reverse=True)[: _PROFILE_ROW_COUNT + 1]
    ]
    return harness.format_markdown_table(["kernel", "microseconds", "launches"], rows)


def _format_milliseconds(result: dict[str, Any]) -> str:
    return f"{1e3 * result['unit_seconds']:,.3f}"
