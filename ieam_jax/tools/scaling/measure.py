"""One point of a study: a config's train step on a number of devices."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
from typing import Any

import jax
import numpy as np

from ieam_jax.config import history
from ieam_jax.config.loading import list_executed_files
from ieam_jax.config.schema import Config
from ieam_jax.config.validation import restore_config
from ieam_jax.errors import UserError
from ieam_jax.runtime import allocator, devices, memory, targets
from ieam_jax.runtime.compilation_cache import enable_compilation_cache
from ieam_jax.runtime.throughput import measure_matmul_rate
from ieam_jax.tools import synthetic
from ieam_jax.training import fsdp
from ieam_jax.training.learner import Learner

OUT_OF_MEMORY = "out of memory"


def measure_point(config: Config, device_count: int, steps: int) -> dict[str, Any]:
    """What was measured, with a `status` that says why if something was not."""
    if not targets.is_cpu():
        return _measure_in_process(config, device_count, steps)
    # A process fixes its number of simulated devices at its start, and may be killed for memory.
    config_files = list(map(str, list_executed_files()))
    process = subprocess.run(
        [sys.executable, "-m", "ieam_jax.tools.scaling.measure"],
        input=json.dumps([config_files, config.model_dump(), device_count, steps]),
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(device_count), "JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        text=True,
    )
    if process.returncode == -signal.SIGKILL:
        return {"status": OUT_OF_MEMORY}
    return {"status": "failed"} if process.returncode else json.loads(process.stdout)


def get_memory_bytes(compiled: Any) -> int:
    """What the compiler expects one device to hold during a step."""
    analysis = compiled.memory_analysis()
    results = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return analysis.argument_size_in_bytes + results + analysis.temp_size_in_bytes


def count_gathered_bytes(learner: Learner) -> int:
    """The size of the parameters that fsdp gathers for one micro-batch, in both passes."""
    params = learner.get_state_shapes().params
    total = _count_bytes(params)
    for name, block in params["backbone"].items():
        if learner.trainer.gathers_blocks and fsdp.is_block(name):
            value_count = sum(x.size for x in jax.tree.leaves(block) if x.ndim > 1)
            pass_count = 1 if name in learner.trainer.frozen else 2
            itemsize = np.dtype(learner.backbone.dtype).itemsize
            total += value_count * pass_count * itemsize - _count_bytes(block)
    return total


def _measure_in_process(config: Config, device_count: int, steps: int) -> dict[str, Any]:
    measured: dict[str, Any] = {}
    try:
        with devices.limit_devices(device_count):
            _measure(config, steps, measured)
    except UserError as error:
        return {"status": str(error)}
    except Exception as error:
        if not memory.is_out_of_memory(error):
            raise
        return measured | {"status": OUT_OF_MEMORY}
    return measured | {"status": "ok"}


def _measure(config: Config, steps: int, measured: dict[str, Any]) -> None:
    """Fills `measured` as it goes, so that a point which does not fit keeps its analysis."""
    learner, batch = synthetic.create_learner(config), synthetic.create_batch(config)
    trainer, shapes = learner.trainer, learner.get_state_shapes()
    step = learner.step.lower(shapes, batch).compile()
    measured.update(
        memory_bytes=get_memory_bytes(step),
        state_bytes=step.memory_analysis().argument_size_in_bytes,
        gathered_bytes=count_gathered_bytes(learner),
        gradient_bytes=_count_bytes(trainer.select_trainable(shapes.params)),
        micro_batch=trainer.micro_batch,
    )
    if not steps:
        return
    batch = devices.shard_batch(batch)
    state = step(learner.init_state(), batch)[0]
    jax.block_until_ready(state)
    started = time.perf_counter()
    for _ in range(steps):
        state = step(state, batch)[0]
    jax.block_until_ready(state)
    measured["seconds"] = (time.perf_counter() - started) / steps
    del state
    # Simulated devices share one processor's rate.
    sharing_count = devices.get_device_count() if targets.is_cpu() else jax.device_count()
    measured["matmul_flops"] = measure_matmul_rate(learner.backbone.dtype) / sharing_count
    if not trainer.frozen:
        measured["flops"] = (
            3 * config.train.batch_size * learner.backbone.cost.flops
        )  # Backward costs two.


def _count_bytes(shapes: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))


if __name__ == "__main__":
    allocator.retain_freed_memory()
    enable_compilation_cache()
    config_files, fields, *numbers = json.load(sys.stdin)
    for config_file in config_files:  # They may register components.
        runpy.run_path(config_file)
    print(
        json.dumps(
            _measure_in_process(restore_config(fields, history.get_current_version()), *numbers)
        )
    )
