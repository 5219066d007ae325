"""Orbax checkpoints of a train state."""

import contextlib
import shutil
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jax import Array, lax

from ieam_jax import hosts
from ieam_jax.errors import DIVERGENCE_ADVICE, UserError, get_first_line
from ieam_jax.runtime import memory
from ieam_jax.storage.arrays import load_arrays, save_arrays
from ieam_jax.training.step import TrainState
from ieam_jax.utils.console import logger

MAX_CHECKPOINTS = 2
_VARIABLES, _COMMIT_FILE = "variables.safetensors", "commit_success.txt"


@jax.jit
def _check_state(state: TrainState) -> tuple[Array, Array]:
    """Whether all values are finite, and a checksum that no sharding changes."""
    leaves = jax.tree.leaves(state)
    finite = jnp.stack([jnp.isfinite(x).all() for x in leaves]).all()
    return finite, jnp.stack([lax.bitcast_convert_type(x, jnp.uint32).sum() for x in leaves]).sum()


class Checkpoints:
    """The newest few states of one stage, and beside them the variables that validated best."""

    def __init__(self, directory: Path) -> None:
        hosts.run_on_primary(lambda: _remove_unfinished(directory))
        # A file marks a checkpoint as complete, since a mounted bucket cannot rename a directory.
        options = ocp.CheckpointManagerOptions(
            max_to_keep=MAX_CHECKPOINTS,
            temporary_path_class=ocp.path.atomicity.CommitFileTemporaryPath,
        )
        self._directory, self._best = directory, directory.with_name(f"{directory.name}-best")
        self._manager = ocp.CheckpointManager(directory, options=options)

    @property
    def steps(self) -> list[int]:
        """With the one that is being written."""
        return sorted(self._manager.all_steps())

    def save(self, step: int, state: TrainState) -> None:
        """Returns once the state is on the host. A thread then writes it."""
        if step > max(self.steps, default=0):
            finite, checksum = _check_state(state)
            if not finite:
                raise UserError(
                    f"The weights are not finite after step {step:,}. {DIVERGENCE_ADVICE}"
                )
            with self._explain_write_errors():
                metadata = {"checksum": int(checksum)}
                arguments = ocp.args.StandardSave(state)
                self._manager.save(step, args=arguments, force=True, custom_metadata=metadata)

    def wait(self) -> None:
        with self._explain_write_errors():
            self._manager.wait_until_finished()

    def restore(self, shapes: TrainState) -> TrainState:
        """The newest intact state, on the current devices, whatever sharding it was saved with."""
        damaged = {}
        for step in reversed(self.steps):
            try:
                state = self._manager.restore(step, args=ocp.args.StandardRestore(shapes))
                if self._manager.metadata(step).custom_metadata["checksum"] == _compute_checksum(
                    state
                ):
                    break
                damaged[step] = "its checksum is wrong"
            except Exception as error:  # Orbax has no type of error for damage.
                if memory.is_out_of_memory(error):
                    raise
                damaged[step] = get_first_line(error)[:200]
        else:
            raise UserError(
                f"No checkpoint in {self._directory} is intact ({damaged[step]}). Restore it "
                "from a copy, or delete it to train its stage again."
            )
        for damaged_step, cause in damaged.items():
            logger.info(f"Checkpoint {damaged_step:,} is damaged ({cause}). Using step {step:,}.")
            self._manager.delete(damaged_step)
        return state

    def write_best(self, step: int, variables: Any) -> None:
        def write() -> None:
            (directory := self._best / str(step)).mkdir(parents=True, exist_ok=True)
            save_arrays(directory / _VARIABLES, variables)

        hosts.run_on_primary(write)

    def read_best(self, step: int) -> Any:
        advice = f"Restore it from a copy, or delete {self._directory} to train again."
        return load_arrays(self._best / str(step) / _VARIABLES, advice)

    def drop_best_except(self, steps: Container[int]) -> None:
        for directory in self._best.glob("*") if hosts.is_primary() else ():
            if directory.name.isdigit() and int(directory.name) not in steps:
                shutil.rmtree(directory)

    def clear(self) -> None:
        for step in self.steps:
            self._manager.delete(step)

    def close(self) -> None:
        with self._explain_write_errors():
            self._manager.close()

    @contextlib.contextmanager
    def _explain_write_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore raises the latter for a full disk.
            raise UserError(
                f"Could not write a checkpoint in {self._directory}: "
                f"{get_first_line(error)[:300]}\n"
                "If the disk is full, free some space. The same command then resumes."
            ) from None


def _compute_checksum(state: TrainState) -> int:
    return int(_check_state(state)[1])


def get_latest_step(directory: Path) -> int:
    """0 if there is no checkpoint."""
    names = (path.parent.name for path in directory.glob(f"*/{_COMMIT_FILE}"))
    return max((int(name) for name in names if name.isdigit()), default=0)


def _remove_unfinished(directory: Path) -> None:
    """What a killed process left."""
    for path in directory.glob("[0-9]*/"):
        if not (path.name.isdigit() and (path / _COMMIT_FILE).exists()):
            logger.info(f"Checkpoint {path.name} is damaged or unfinished, so it is removed.")
            shutil.rmtree(path)
