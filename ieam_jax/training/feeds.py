"""The ways in which batches reach the train step.

`list_dispatches` gives a step count and the input of those steps. `run` takes the `steps` of that
input, counted from 0, in one dispatch, and by default all of them.
"""

import dataclasses
import itertools
from typing import Any

import grain
import jax
import numpy as np

from ieam_jax import hosts
from ieam_jax.runtime import devices
from ieam_jax.training.learner import Learner
from ieam_jax.training.step import Metrics, TrainState

STEPS_PER_DISPATCH = 128  # The maximum. The loop takes fewer if they are slow.


@dataclasses.dataclass(frozen=True)
class Streamed:
    """Sends each batch to the devices. `batches` has this host's shard of every step's."""

    batches: grain.MapDataset

    def list_dispatches(self, start: int, stop: int, steps_per_epoch: int) -> grain.MapDataset:
        return self.batches[start:stop].map(lambda batch: (1, devices.shard_batch(batch)))

    def run(
        self, learner: Learner, state: TrainState, batch: Any, steps: range | None = None
    ) -> tuple[TrainState, Metrics]:
        return learner.step(state, batch)

    def lower(self, learner: Learner) -> jax.stages.Lowered:
        """The program that `run` dispatches. Nothing is sent to a device."""
        return learner.step.lower(learner.get_state_shapes(), self.batches[0])


@dataclasses.dataclass(frozen=True)
class Constant(Streamed):
    """Gives every step the same batch, which is on the devices already."""

    batches: Any

    def list_dispatches(self, start: int, stop: int, steps_per_epoch: int) -> grain.MapDataset:
        return grain.MapDataset.range(start, stop).map(lambda _: (1, self.batches))

    def lower(self, learner: Learner) -> jax.stages.Lowered:
        return learner.step.lower(learner.get_state_shapes(), self.batches)


@dataclasses.dataclass(frozen=True)
class Resident:
    """Keeps all examples on the devices, which then take many steps without the host.

    Attributes:
        examples: arrays with a row per example, sharded over the devices.
        selections: for each step, what `Trainer.select_fn` needs to build the global batch, by
            default its row indices. It is endless, and indexed by step.
    """

    examples: Any
    selections: grain.MapDataset

    def list_dispatches(self, start: int, stop: int, steps_per_epoch: int) -> grain.MapDataset:
        def load(steps: range) -> tuple[int, Any]:
            return len(steps), (devices.shard_batch(self._stack_selections(steps)), len(steps))

        epoch_ends = range(start + -start % steps_per_epoch, stop, steps_per_epoch)
        spans = [
            range(first, min(first + STEPS_PER_DISPATCH, end))
            for begin, end in itertools.pairwise([start, *epoch_ends, stop])
            for first in range(begin, end, STEPS_PER_DISPATCH)
        ]
        return grain.MapDataset.source(spans).map(load)

    def run(
        self, learner: Learner, state: TrainState, inputs: Any, steps: range | None = None
    ) -> tuple[TrainState, Metrics]:
        selections, step_count = inputs
        bounds = devices.shard_batch(_get_bounds(steps or range(step_count)))
        return learner.steps(state, (self.examples, selections, bounds))

    def lower(self, learner: Learner) -> jax.stages.Lowered:
        plan = self.examples, self._stack_selections(range(1)), _get_bounds(range(1))
        return learner.steps.lower(learner.get_state_shapes(), plan)

    def _stack_selections(self, steps: range) -> Any:
        """This host's shard, with the steps on axis 1, padded to one shape."""

        def stack(*columns: np.ndarray) -> np.ndarray:
            padding = [np.zeros_like(columns[0])] * (STEPS_PER_DISPATCH - len(columns))
            stacked = hosts.get_process_shard(np.stack([*columns, *padding], axis=1))
            return stacked.astype(jax.dtypes.canonicalize_dtype(stacked.dtype), copy=False)

        return jax.tree.map(stack, *(self.selections[step] for step in steps))


def _get_bounds(steps: range) -> np.ndarray:
    return np.tile(
        np.array([steps.start, steps.stop], np.int32), devices.get_device_count(local=True)
    )


Feed = Streamed | Resident
