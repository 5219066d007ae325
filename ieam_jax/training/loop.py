"""The training loop: steps, validation, checkpoints and exact resume."""

import contextlib
import dataclasses
import itertools
import math
import signal
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ieam_jax import hosts
from ieam_jax.config.schema import Train
from ieam_jax.data import loader
from ieam_jax.errors import DIVERGENCE_ADVICE, UserError
from ieam_jax.runtime import allocator, targets
from ieam_jax.storage.layout import RunLayout
from ieam_jax.training.checkpoints import Checkpoints, get_latest_step
from ieam_jax.training.duration import DurationEstimate
from ieam_jax.training.feeds import Feed
from ieam_jax.training.interrupts import Interrupted, Interrupts
from ieam_jax.training.learner import Learner
from ieam_jax.training.metric_writer import MetricWriter
from ieam_jax.training.step import Metrics, TrainState
from ieam_jax.utils import console, files
from ieam_jax.utils.console import logger
from ieam_jax.weights.backbone import Variables

_PROFILED_DISPATCHES = 3
# Hosts must pause together. Agreeing makes the devices wait, so they do it only this often.
_DISPATCHES_PER_SYNC = 8
# These bound how far the host leads an accelerator, and therefore the delay of Ctrl-C.
DISPATCH_SECONDS = 0.125
READ_INTERVAL_SECONDS = 0.5
# For a step this slow, page faults cost little, and the retained memory is large.
_MIN_RELEASE_SECONDS = 60
_MAX_DISPATCHES_PER_READ = 16  # Each one in flight holds its batch in device memory.


@dataclasses.dataclass(frozen=True)
class Stage:
    """One training from the initial weights.

    Attributes:
        load_pretrained: gives the backbone's initial variables, or None for random ones.
        feed: or a function that builds it from the state, which is called only if steps remain.
        validate: scores the variables, after every epoch and after the last step.
        keep_best: a validation metric. The stage then also validates before its first step, and
            its result is the variables with the highest value, and not the last.
        duration: the whole run's estimate, which gets this stage's timings.
    """

    name: str
    steps: int
    steps_per_epoch: int
    images_per_step: int
    learner: Learner
    load_pretrained: Callable[[], Variables | None]
    feed: Feed | Callable[[TrainState], Feed]
    validate: Callable[[Variables], dict[str, float]] | None = None
    keep_best: str | None = None
    duration: DurationEstimate | None = None

    def is_epoch_end(self, step: int) -> bool:
        is_epoch_boundary = step % self.steps_per_epoch == 0
        return step == self.steps or (
            is_epoch_boundary and (step > 0 or self.keep_best is not None)
        )


@dataclasses.dataclass
class History:
    """What a stage has measured. Timing leaves out compilation, validation and checkpoints."""

    validations: dict[int, dict[str, float]] = dataclasses.field(default_factory=dict)
    timed_images: int = 0
    timed_seconds: float = 0.0
    input_seconds: float = 0.0  # The part of the time in which the devices had no batch.

    def get_best_step(self, metric: str, multiple_of: int = 1, until: float = math.inf) -> int:
        """The validated step with the highest value. Of several, the first."""
        steps = [x for x in sorted(self.validations) if x % multiple_of == 0 and x <= until]
        return max(steps, key=lambda step: self.validations[step][metric])


def summarize_throughput(*histories: History) -> dict[str, float | None]:
    images = sum(history.timed_images for history in histories)
    seconds = sum(history.timed_seconds for history in histories)
    waited = sum(history.input_seconds for history in histories)
    return {
        "train_images_per_second": images / seconds if images else None,
        "input_wait_percent": 100 * waited / seconds if images else None,
    }


def fit(stage: Stage, layout: RunLayout, train: Train) -> tuple[Variables, History]:
    """Trains to the stage's end from its newest checkpoint. Returns the variables and history."""
    with contextlib.ExitStack() as resources:
        loop = _Loop(stage, layout, train, resources)
        loop.run(layout.profile / stage.name if train.profile else None)
    if stage.keep_best:
        return loop.checkpoints.read_best(loop.history.get_best_step(stage.keep_best)), loop.history
    return hosts.all_gather(loop.state.variables), loop.history


def count_steps(train: Train, epochs: Fraction, steps_per_epoch: int) -> int:
    steps = math.ceil(epochs * steps_per_epoch)
    return min(steps, train.steps or steps)


def count_remaining_steps(layout: RunLayout, stage_name: str, steps: int) -> int:
    """How many of a stage's `steps` remain. Refuses a length that would discard training."""
    saved = get_latest_step(layout.checkpoints / stage_name)
    if saved > steps:
        raise UserError(
            f"{layout.path} has trained for {saved:,} steps in its {stage_name} stage, and this "
            f"config ends after {steps:,}. Raise train.epochs or train.steps, or use another "
            "--workdir."
        )
    return steps - saved


class _Loop:
    def __init__(
        self, stage: Stage, layout: RunLayout, train: Train, resources: contextlib.ExitStack
    ) -> None:
        self.stage, self.save_seconds = stage, 60 * train.checkpoint_minutes
        self.checkpoint_count = train.checkpoint_count
        self.history_path = layout.checkpoints / f"{stage.name}.json"
        self.checkpoints = Checkpoints(layout.checkpoints / stage.name)
        resources.callback(self.checkpoints.close)
        if max(self.checkpoints.steps, default=0) > stage.steps:
            self.checkpoints.clear()  # A longer search chose a shorter length.
        if self.checkpoints.steps:
            self.state = self.checkpoints.restore(stage.learner.get_state_shapes())
            self.step = int(self.state.step)
            logger.info(f"Resuming the {stage.name} stage at step {self.step:,}.")
            self.history = self._read_history()
        else:
            self.state, self.history = stage.learner.init_state(stage.load_pretrained()), History()
            self.step = 0
        self.first_step, self.stopping, self.save_is_due = self.step, False, False
        self.step_seconds, self.steps_per_dispatch = math.inf, 1

        self.metric_writer = None
        if hosts.is_primary():
            self.metric_writer = MetricWriter(
                layout, stage.name, self.step, self.history.validations
            )
            resources.callback(self.metric_writer.close)
        if self.step < stage.steps:
            self.feed = stage.feed(self.state) if callable(stage.feed) else stage.feed
            inputs = self.feed.list_dispatches(self.step, stage.steps, stage.steps_per_epoch)
            self.dispatches = self._split_inputs(resources.enter_context(loader.prefetch(inputs)))
        self.bar = resources.enter_context(
            console.create_progress_bar(
                stage.name, total=stage.steps, initial=self.step, unit="step"
            )
        )
        self.interrupts = resources.enter_context(Interrupts())
        self.save_at = time.monotonic() + self.save_seconds

    def run(self, profile: Path | None) -> None:
        while not self._sync_stop_flags():
            if self.stage.is_epoch_end(self.step) and self.step not in self.history.validations:
                self._validate()
                if self._sync_stop_flags():
                    break
            if self.step == self.stage.steps:
                break
            if profile and self.step > self.first_step:  # The first dispatch compiles.
                with jax.profiler.trace(profile, create_perfetto_trace=hosts.is_primary()):
                    self._train_to_next_pause(_PROFILED_DISPATCHES)
                logger.info(f"Profile: {profile}")
                profile = None
            else:
                self._train_to_next_pause(1 if self.step == self.first_step else None)
            if self.save_is_due:
                self._save()
        self._save()
        self.checkpoints.wait()
        if self._sync_stop_flags():
            saved = max(self.checkpoints.steps, default=0) if self.checkpoint_count else self.step
            raise Interrupted(
                self.interrupts.received or signal.SIGTERM,
                f"Stopped, and saved step {saved:,} of the {self.stage.name} stage. "
                "Run the same command to resume.",
            )

    def _split_inputs(self, inputs: Iterator[tuple[int, Any]]) -> Iterator[tuple[Any, range]]:
        """Each dispatch's input, and the steps of it that take about `DISPATCH_SECONDS`."""
        for step_count, values in inputs:
            steps = range(0)
            while steps.stop < step_count:
                steps = range(steps.stop, min(steps.stop + self.steps_per_dispatch, step_count))
                yield values, steps

    def _sync_stop_flags(self) -> bool:
        """Agrees with the other hosts on stopping, saving and the length of a dispatch.

        Returns whether to stop.
        """
        flags = self.interrupts.received is not None, time.monotonic() >= self.save_at
        gathered = hosts.all_gather(np.array([[*flags, self.step_seconds]], np.float32))
        stopping, save_is_due, step_seconds = gathered.max(axis=0).tolist()
        self.stopping, self.save_is_due = bool(stopping), bool(save_is_due)
        self.steps_per_dispatch = max(int(DISPATCH_SECONDS / step_seconds), 1)
        return self.stopping

    def _train_to_next_pause(self, untimed_dispatches: int | None) -> None:
        """Returns with every step's loss checked, so that the state may be saved."""
        previous: list[tuple[range, Metrics]] = []
        current: list[tuple[range, Metrics]] = []
        start_step, start, waited = self.step, time.monotonic(), 0.0
        self.timed_step, self.timed_at = start_step, start
        for dispatched in itertools.count(1):
            requested_at = time.monotonic()
            inputs, steps = next(self.dispatches)
            if self.state.step.is_ready():  # type: ignore[attr-defined]
                waited += time.monotonic() - requested_at
            self.state, metrics = self.feed.run(self.stage.learner, self.state, inputs, steps)
            current.append((range(self.step + 1, self.step + len(steps) + 1), metrics))
            self.step += len(steps)
            seconds = (self.step + 1 - current[0][0].start) * self.step_seconds
            if targets.is_cpu():  # Leading would only take cores from the step.
                self._record(current, start_step, start)
                current = []
                if self.step_seconds > _MIN_RELEASE_SECONDS:
                    allocator.release_freed_memory()
            elif seconds >= READ_INTERVAL_SECONDS or len(current) == _MAX_DISPATCHES_PER_READ:
                # The device runs this interval's dispatches while the host logs the previous one.
                self._record(previous, start_step, start)
                previous, current = current, []
            is_last = self.stage.is_epoch_end(self.step) or dispatched == untimed_dispatches
            if is_last or not hosts.is_multihost() or dispatched % _DISPATCHES_PER_SYNC == 0:
                self._sync_stop_flags()
            if is_last or self.stopping or self.save_is_due:
                break
        self._record(previous + current, start_step, start)
        if not untimed_dispatches:
            self.history.timed_images += (self.step - start_step) * self.stage.images_per_step
            self.history.timed_seconds += time.monotonic() - start
            self.history.input_seconds += waited

    def _record(
        self, dispatches: list[tuple[range, Metrics]], start_step: int, start: float
    ) -> None:
        """Reads the dispatches' metrics in one transfer, then checks and logs every step."""
        if not dispatches:
            return
        for steps, metrics in jax.device_get(dispatches):
            columns = {name: np.ravel(x).tolist() for name, x in metrics.items()}
            for index, step in enumerate(steps):
                values = {name: column[index] for name, column in columns.items()}
                if not math.isfinite(values["loss"]):
                    raise UserError(
                        f"The loss is {values['loss']} at step {step:,} of the {self.stage.name} "
                        f"stage. {DIVERGENCE_ADVICE}"
                    )
                self._log("train", step, values)
        step_seconds = self._update_timing(step, start_step, start)
        rate = self.stage.images_per_step / step_seconds
        self.bar.set_postfix_str(f"loss {values['loss']:.3f}, {rate:,.1f} images/s", refresh=False)
        self.bar.update(step + 1 - dispatches[0][0].start)

    def _update_timing(self, read_step: int, start_step: int, start: float) -> float:
        """Returns the seconds per step since `start`, which was the time at `start_step`."""
        is_idle = self.state.step.is_ready()  # type: ignore[attr-defined]
        finished_step, now = self.step if is_idle else read_step, time.monotonic()
        step_seconds = (now - start) / (finished_step - start_step)
        is_compiled = start_step > self.first_step
        if is_compiled:
            self.step_seconds = step_seconds
        if self.stage.duration:
            seconds = now - self.timed_at if is_compiled else None
            self.stage.duration.record_steps(finished_step - self.timed_step, seconds)
        self.timed_step, self.timed_at = finished_step, now
        return step_seconds

    def _log(self, split: str, step: int, values: dict[str, float]) -> None:
        if self.metric_writer:
            self.metric_writer.write(split, step, step / self.stage.steps_per_epoch, values)

    def _validate(self) -> None:
        if self.stage.validate is None:
            return
        start, values, variables = time.monotonic(), None, hosts.all_gather(self.state.variables)
        with contextlib.nullcontext() if hosts.is_multihost() else self.interrupts.allow_abort():
            values = hosts.broadcast_from_primary(self.stage.validate(variables))
        if values is not None:
            self._log("validation", self.step, values)
            self.history.validations[self.step] = values
            epoch = self.step / self.stage.steps_per_epoch
            summary = ", ".join(f"{name} {value:.3g}" for name, value in values.items())
            logger.info(f"Validation after epoch {epoch:.3g}: {summary}")
            if self.step in self._list_best_steps():
                self.checkpoints.write_best(self.step, variables)
                self._save()
            if self.stage.duration:
                self.stage.duration.record_validation(time.monotonic() - start)

    def _list_best_steps(self) -> set[int]:
        """The best now and as of each checkpoint. A longer run counts only whole epochs."""
        if not (self.stage.keep_best and self.history.validations):
            return set()
        return {
            self.history.get_best_step(self.stage.keep_best, multiple, until)
            for multiple in (1, self.stage.steps_per_epoch)
            for until in (self.step, *self.checkpoints.steps)
        }

    def _save(self) -> None:
        if self.metric_writer:
            self.metric_writer.flush()
        # The history goes first: on resume, it can be cut back to the checkpoint, but not extended.
        history = dataclasses.asdict(self.history)
        hosts.run_on_primary(lambda: files.write_json(self.history_path, history))
        allocator.release_freed_memory()
        if self._is_checkpoint_allowed():
            self.checkpoints.save(self.step, self.state)
        self.checkpoints.drop_best_except(self._list_best_steps())
        self.save_at = time.monotonic() + self.save_seconds

    def _is_checkpoint_allowed(self) -> bool:
        """With a count, one is allowed for each such fraction of the stage that is complete."""
        count, saved = self.checkpoint_count, max(self.checkpoints.steps, default=0)
        return (
            not count or self.step * count // self.stage.steps > saved * count // self.stage.steps
        )

    def _read_history(self) -> History:
        stored = files.read_json(self.history_path)
        # A shorter run may have ended, and been validated, in the middle of an epoch.
        stored["validations"] = {
            int(step): values
            for step, values in stored["validations"].items()
            if int(step) <= self.step and self.stage.is_epoch_end(int(step))
        }
        return History(**stored)
