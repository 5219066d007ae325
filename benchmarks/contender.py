"""A workload in a process of its own, so that it shares no memory or threads with another."""

import contextlib
import dataclasses
import multiprocessing
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock


@dataclasses.dataclass(frozen=True)
class Workload:
    """What a contender times. A unit of work is the benchmark's, such as one train step.

    Attributes:
        step: an accelerator may still be busy when it returns.
        synchronize: returns once all steps are done.
        metadata: versions, the device and the like. It includes "platform".
        get_units_per_step: how many units of work one call of `step` does.
        calibrate: on an accelerator, receives the seconds of a step before each round.
        measure_flops: the FLOPs in a unit of work, and the FLOP/s of a plain matmul.
        release_memory: returns cached GPU memory to the driver, for the other contenders.
        prefetch_count: steps that it prepares between rounds. They are consumed untimed.
        measure: times a round by itself. It gives "unit_seconds", and any other metrics.
        profile: the kernels' times while it runs a function that does so many units of work.
    """

    step: Callable[[], object]
    synchronize: Callable[[], object]
    metadata: dict[str, Any]
    get_device_peak_bytes: Callable[[], int | None] = lambda: None
    get_units_per_step: Callable[[], float] = lambda: 1
    calibrate: Callable[[float], object] = lambda seconds: None
    measure_flops: Callable[[], tuple[float, float] | None] = lambda: None
    release_memory: Callable[[], object] = lambda: None
    prefetch_count: int = 0
    measure: Callable[[], dict[str, float]] | None = None
    profile: Callable[[Callable[[], object], float], list[dict[str, Any]]] | None = None


Builder = Callable[[], Workload]  # It must be picklable.


class ContenderError(Exception):
    """A contender raised an exception, exited or timed out."""


def signal_process_group(process_id: int, signal_number: int) -> None:
    """Signals a child and its descendants, or the child alone until it has created its group."""
    for send in os.killpg, os.kill:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            return send(process_id, signal_number)


class Contender:
    """Builds and warms up a workload in the background. `receive` gives the first reply."""

    def __init__(
        self,
        build: Builder,
        environment: Mapping[str, str],
        warm_up: bool,
        log_path: Path | None = None,
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        self._process = context.Process(
            target=_serve_requests, args=(build, child_connection, warm_up, log_path)
        )
        with mock.patch.dict(os.environ, environment):
            self._process.start()
        child_connection.close()

    def receive(self, timeout: float | None = None) -> Any:
        """The next reply. On a `ContenderError`, the process has been killed."""
        try:
            if self.connection.poll(timeout):
                reply, error = self.connection.recv()
            else:
                error = f"no reply within {timeout:.0f} seconds"
        except (EOFError, OSError):
            self._process.join(1)
            error = f"the process exited with code {self._process.exitcode}"
        if error:
            self.kill()
            raise ContenderError(error)
        return reply

    def request(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Calls a method of the process's `_Timer`."""
        with contextlib.suppress(OSError):  # `receive` reports the exit code.
            self.connection.send((method, arguments))
        return self.receive(timeout)

    def send_signal(self, signal_number: int) -> None:
        if not self.connection.closed:
            signal_process_group(self._process.pid, signal_number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self._process.join(5)  # The driver frees the GPU memory as the process exits.
        self.connection.close()


class _Timer:
    def __init__(self, workload: Workload, warm_up: bool) -> None:
        self._workload = workload
        self._is_warm_accelerator = warm_up and workload.metadata["platform"] != "cpu"
        self.first_step_seconds = 0.0
        if warm_up:
            self.first_step_seconds = self._time_steps(0)
            for _ in range(3 if self._is_warm_accelerator else 1):  # CUDA graphs record late.
                self._time_steps(0)
            workload.release_memory()

    def time_round(self, min_seconds: float) -> dict[str, float]:
        workload = self._workload
        if workload.measure:
            metrics = workload.measure()
        else:
            if self._is_warm_accelerator:  # This step also allocates the released memory again.
                workload.calibrate(self._time_steps(0))
            for _ in range(workload.prefetch_count):
                workload.step()
            seconds = self._time_steps(min_seconds)
            metrics = {"unit_seconds": seconds / workload.get_units_per_step()}
        workload.release_memory()
        return metrics | {"peak_bytes": workload.get_device_peak_bytes() or _get_host_peak_bytes()}

    def measure_flops(self) -> tuple[float, float] | None:
        return self._workload.measure_flops()

    def profile_step(self) -> list[dict[str, Any]] | None:
        profile, unit_count = self._workload.profile, self._workload.get_units_per_step()
        return profile(lambda: self._time_steps(0), unit_count) if profile else None

    def _time_steps(self, min_seconds: float) -> float:
        """The mean seconds per step, over at least one."""
        start, step_count = time.perf_counter(), 0
        while not step_count or time.perf_counter() - start < min_seconds:
            self._workload.step()
            step_count += 1
        self._workload.synchronize()
        return (time.perf_counter() - start) / step_count


def _serve_requests(
    build: Builder, connection: Connection, warm_up: bool, log_path: Path | None
) -> None:
    os.setpgid(0, 0)  # Signals then reach its compilers and data loaders too.
    if log_path:
        with log_path.open("ab") as log:
            for stream in sys.stdout, sys.stderr:
                os.dup2(log.fileno(), stream.fileno())
    try:
        workload = build()
        timer = _Timer(workload, warm_up)
        reply: Any = {"metadata": workload.metadata, "first_step_seconds": timer.first_step_seconds}
        while True:
            connection.send((reply, None))
            method, arguments = connection.recv()
            reply = getattr(timer, method)(*arguments)
    except Exception:
        with contextlib.suppress(OSError):  # The parent may have exited.
            connection.send((None, traceback.format_exc()))


def _get_host_peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
