import argparse
import functools
import time

import pytest

from benchmarks import gpu_report, harness
from benchmarks.scheduler import Job, Limits, Scheduler
from tests.benchmarks.fake_workloads import build_workload, get_heartbeat_count

pytestmark = pytest.mark.slow


def create_job(directory, behavior, *peers, memory_gib=0):
    build = functools.partial(build_workload, directory)
    args = argparse.Namespace(peers=peers, rounds=2, seconds=0)
    ours = {harness.OURS: functools.partial(build, behavior)}
    return Job(behavior, harness.Benchmark(ours, build, args, 8), memory_gib)


def run_jobs(directory, *jobs, timeout=120, on_progress=None, **limits):
    limits = {"core_count": 9, "memory_gib": 10, "build_timeout": 99, "request_timeout": 9} | limits
    messages, limits = [], Limits(time.monotonic() + timeout, **limits)
    Scheduler(jobs, limits, directory / "log", on_progress or messages.append).run()
    return messages


def assert_no_heartbeat(directory):
    time.sleep(0.1)
    count = get_heartbeat_count(directory)
    time.sleep(0.3)
    assert get_heartbeat_count(directory) == count > 0


def test_failures_keep_the_other_results(tmp_path):
    job = create_job(tmp_path, "out-of-memory", "raise", "exit", "compiled", "hang-in-round")
    run_jobs(tmp_path, job, request_timeout=3)
    assert gpu_report.compute_ratios(job.results) == {"ieam-jax": {"peer": "eager", "ratio": 4}}
    assert job.results["ieam-jax"]["rates"] == [64, 64]
    assert sorted(gpu_report.list_failures([job])) == [
        "out-of-memory, compiled: ValueError: the build failed",
        "out-of-memory, exit: the process exited with code 3",
        "out-of-memory, hang-in-round: no reply within 3 seconds",
        "out-of-memory, raise: ValueError: the build failed",
    ]


def test_other_processes_are_paused_during_a_timing_and_killed_at_their_timeout(tmp_path):
    hanging, observing = create_job(tmp_path, "hang"), create_job(tmp_path, "observe")
    counts = {}

    def record_count(message):
        counts[message] = get_heartbeat_count(tmp_path)

    run_jobs(tmp_path, hanging, observing, build_timeout=10, on_progress=record_count)
    assert observing.results["ieam-jax"]["heartbeats"] == 0
    assert counts["hang: finished"] > counts["observe: timed"] + 10
    assert "not built within" in hanging.results["ieam-jax"]["error"]
    assert_no_heartbeat(tmp_path)


def test_near_the_deadline_a_partly_built_benchmark_is_timed(tmp_path):
    partial = create_job(tmp_path, "observe", "hang", memory_gib=6)
    blocking, waiting = create_job(tmp_path, "hang", memory_gib=4), create_job(tmp_path, "last")
    waiting.memory_gib = 7
    run_jobs(tmp_path, partial, blocking, waiting, timeout=15)
    assert partial.results["ieam-jax"]["rate"] == 64
    assert gpu_report.list_failures([partial, blocking, waiting]) == [
        "observe, hang: not built before the deadline",
        "hang, ieam-jax: not timed before the deadline",
        "last, ieam-jax: not started before the deadline",
    ]
    assert_no_heartbeat(tmp_path)


def test_benchmark_waits_for_memory_while_a_smaller_one_starts(tmp_path):
    jobs = [create_job(tmp_path, name, memory_gib=x) for name, x in [("a", 6), ("b", 6), ("c", 4)]]
    messages = run_jobs(tmp_path, *jobs)
    assert messages[:2] == ["a: building", "c: building"]
    assert messages.index("a: finished") < messages.index("b: building")
    assert all(job.results["ieam-jax"]["rate"] == 64 for job in jobs)
