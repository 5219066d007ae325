"""Builds many benchmarks' contenders in parallel, and times each benchmark with the rest paused.

Compilers autotune on the GPU, so every other process is stopped (SIGSTOP) during a timing.
"""

import contextlib
import dataclasses
import multiprocessing.connection
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks import harness
from benchmarks.contender import Contender, ContenderError, signal_process_group
from ieam_jax.runtime import memory

_POLL_SECONDS = 0.25
_DRAIN_SECONDS = 0.3  # For the GPU to finish what the paused processes have queued.
_OVERHEAD_SECONDS = 3  # Per contender, for its untimed steps and its profile.


@dataclasses.dataclass
class Job:
    """A benchmark and its progress.

    Attributes:
        memory_gib: the GPU memory that is reserved while it runs.
        results: a contender has a "rate" once it is timed, and an "error" if it failed.
        contenders: the live processes. Those without a result are still building.
    """

    name: str
    benchmark: harness.Benchmark
    memory_gib: float = 0
    results: harness.Results = dataclasses.field(default_factory=dict)
    contenders: dict[str, Contender] = dataclasses.field(default_factory=dict)
    start_seconds: float = 0
    retried_names: set[str] = dataclasses.field(default_factory=set)

    @property
    def building(self) -> dict[str, Contender]:
        return {name: x for name, x in self.contenders.items() if name not in self.results}

    @property
    def ready(self) -> dict[str, Contender]:
        return {name: x for name, x in self.contenders.items() if name in self.results}

    def estimate_timing_seconds(self) -> float:
        args = self.benchmark.args
        return len(self.ready) * (args.rounds * max(args.seconds, 1) + _OVERHEAD_SECONDS)


@dataclasses.dataclass(frozen=True)
class BackgroundProcess:
    """A process group that also uses the GPU, such as the tests."""

    process: subprocess.Popen
    core_count: int
    memory_gib: float

    def send_signal(self, signal_number: int) -> None:
        if self.process.poll() is None:
            signal_process_group(self.process.pid, signal_number)


@dataclasses.dataclass(frozen=True)
class Limits:
    """`deadline` is a value of `time.monotonic()`. `build_timeout` excludes pauses."""

    deadline: float
    core_count: int
    memory_gib: float
    build_timeout: float
    request_timeout: float


class Scheduler:
    """Starts `jobs` in order, each as soon as there are cores and GPU memory for all of it."""

    def __init__(
        self,
        jobs: Sequence[Job],
        limits: Limits,
        log_path: Path,
        on_progress: Callable[[str], object],
        background: BackgroundProcess | None = None,
    ) -> None:
        self._pending, self._running = list(jobs), list[Job]()
        self._limits, self._log_path, self._on_progress = limits, log_path, on_progress
        self._background, self._paused_seconds = background, 0.0

    def run(self) -> None:
        """Returns by the deadline, with no process left and an "error" for every untimed one."""
        try:
            while self._get_remaining_seconds() and (
                self._pending or self._running or self._get_background()
            ):
                self._start_jobs()
                self._receive_builds()
                if job := self._select_job_to_time():
                    self._time_job(job)
        finally:
            processes = [x for job in self._running for x in job.contenders.values()]
            for process in *processes, *self._get_background():
                process.send_signal(signal.SIGKILL)
            for job in list(self._running):
                self._finish_job(job, "not timed before the deadline")
            for job in self._pending:
                error = {"error": "not started before the deadline"}
                job.results = dict.fromkeys(job.benchmark.contender_names, error)

    def _get_remaining_seconds(self) -> float:
        return max(self._limits.deadline - time.monotonic(), 0)

    def _get_request_timeout(self) -> float:
        return min(self._limits.request_timeout, self._get_remaining_seconds())

    def _get_unpaused_seconds(self) -> float:
        return time.monotonic() - self._paused_seconds

    def _get_background(self) -> list[BackgroundProcess]:
        is_running = self._background and self._background.process.poll() is None
        return [self._background] if is_running else []

    def _start_jobs(self) -> None:
        for job in list(self._pending):
            background = self._get_background()
            core_count = sum(len(x.building) for x in self._running)
            core_count += sum(x.core_count for x in background) + len(job.benchmark.contender_names)
            memory_gib = sum(x.memory_gib for x in (job, *self._running, *background))
            fits = core_count <= self._limits.core_count and memory_gib <= self._limits.memory_gib
            if fits or not self._running:
                self._pending.remove(job)
                self._running.append(job)
                job.start_seconds = self._get_unpaused_seconds()
                for name in job.benchmark.contender_names:
                    job.contenders[name] = job.benchmark.start_contender(name, self._log_path)
                self._on_progress(f"{job.name}: building")

    def _receive_builds(self) -> None:
        building = [(job, *item) for job in self._running for item in job.building.items()]
        connections = [contender.connection for *_, contender in building]
        if not connections and self._running:
            return
        readable = multiprocessing.connection.wait(connections, _POLL_SECONDS)
        for job, name, contender in building:
            seconds = self._get_unpaused_seconds() - job.start_seconds
            if contender.connection in readable:
                try:
                    job.results[name] = contender.receive() | {"build_seconds": seconds}
                    self._on_progress(f"{job.name}: {name} is ready")
                except ContenderError as error:
                    self._handle_build_error(job, name, str(error))
            elif seconds > self._limits.build_timeout:
                job.contenders.pop(name).kill()
                job.results[name] = {"error": f"not built within {seconds:.0f} seconds"}
                self._on_progress(f"{job.name}: {name} timed out")

    def _handle_build_error(self, job: Job, name: str, error: str) -> None:
        """Retries once after running out of memory. An eager peer replaces a compiled one."""

        del job.contenders[name]
        if memory.is_out_of_memory(RuntimeError(error)) and name not in job.retried_names:
            job.retried_names.add(name)
            replacement = name
        else:
            job.results[name] = {"error": error}
            replacement = re.sub("compiled|graphed", "eager", name)
        if replacement not in job.results | job.contenders:
            job.contenders[replacement] = job.benchmark.start_contender(replacement, self._log_path)
        self._on_progress(f"{job.name}: {name} failed\n{error}")

    def _select_job_to_time(self) -> Job | None:
        """A job that is built, or near the deadline one that is partly built."""
        reserved_seconds = sum(job.estimate_timing_seconds() for job in self._running)
        is_urgent = self._get_remaining_seconds() < reserved_seconds
        built = [job for job in self._running if not job.building]
        return next(iter(built + [job for job in self._running if is_urgent and job.ready]), None)

    def _time_job(self, job: Job) -> None:
        for name, contender in job.building.items():
            contender.kill()
            del job.contenders[name]
            job.results[name] = {"error": "not built before the deadline"}
        with self._pause_others(job):
            harness.time_contenders(
                job.benchmark, job.ready, job.results, self._get_request_timeout
            )
            self._on_progress(f"{job.name}: timed")
            for name, contender in job.ready.items():
                if "error" not in (result := job.results[name]):
                    try:
                        timeout = self._get_request_timeout()
                        result["profile"] = contender.request("profile_step", timeout=timeout)
                    except ContenderError as error:
                        result["profile_error"] = str(error)
        self._finish_job(job, "not timed")

    @contextlib.contextmanager
    def _pause_others(self, job: Job) -> Iterator[None]:
        others = [
            x for other in self._running if other is not job for x in other.contenders.values()
        ]
        processes, start = [*others, *self._get_background()], time.monotonic()
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        try:
            time.sleep(_DRAIN_SECONDS)
            yield
        finally:
            for process in processes:
                process.send_signal(signal.SIGCONT)
            self._paused_seconds += time.monotonic() - start

    def _finish_job(self, job: Job, untimed_error: str) -> None:
        for name, contender in job.contenders.items():
            contender.kill()
            if "rate" not in (result := job.results.setdefault(name, {})):
                result.setdefault("error", untimed_error)
        job.contenders.clear()
        self._running.remove(job)
        self._on_progress(f"{job.name}: finished")
