"""Steps of either library as workloads. Each process imports only the library that it times."""

import dataclasses
import importlib.metadata
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.contender import Workload
from ieam_jax import config as configs
from ieam_jax.config.schema import Config
from ieam_jax.config.validation import validate_config
from ieam_jax.tools import synthetic


def load_config(spec: str, overrides: dict[str, str] | None = None) -> Config:
    return validate_config(configs.load(spec, overrides))


def wrap_jax_step(
    step: Callable[[], object], dtype: Any, flop_count: int | None = None, **metadata: Any
) -> Workload:
    import jax

    from benchmarks import profiling
    from ieam_jax.runtime import devices
    from ieam_jax.runtime.throughput import measure_matmul_rate

    device, outputs = jax.local_devices()[0], [None]

    def dispatch_step() -> None:
        """The host leads the device by one dispatch."""
        outputs.append(step())
        jax.block_until_ready(outputs.pop(0))

    versions = {"jax": jax.__version__, "precision": np.dtype(dtype).name}
    return Workload(
        dispatch_step,
        lambda: jax.block_until_ready(outputs),
        devices.describe_devices() | versions | metadata,
        lambda: (device.memory_stats() or {}).get("peak_bytes_in_use"),
        measure_flops=lambda: (flop_count, measure_matmul_rate(dtype)) if flop_count else None,
        profile=profiling.profile_kernels,
    )


def build_train_step(config_name: str, overrides: dict[str, str]) -> Workload:
    """What a run of the config dispatches on this device."""
    config = load_config(config_name, overrides)
    return wrap_training(config, synthetic.build_training(config))


def wrap_training(config: Config, training: synthetic.Training) -> Workload:
    """Repeats the feed's first dispatch, with as many steps as the training loop would take."""
    import jax

    from ieam_jax.training import feeds, loop

    learner, feed, limit = training.learner, training.feed, feeds.STEPS_PER_DISPATCH
    state = jax.block_until_ready(learner.init_state())
    max_step_count, inputs = feed.list_dispatches(0, limit, limit)[0]
    step_count = 1

    def step() -> object:
        nonlocal state
        state, metrics = feed.run(learner, state, inputs, range(step_count))
        return metrics

    def calibrate(seconds: float) -> None:
        nonlocal step_count
        step_count = min(max(int(step_count * loop.DISPATCH_SECONDS / seconds), 1), max_step_count)

    flop_count = (
        3 * config.train.batch_size * learner.backbone.cost.flops
    )  # The backward pass costs two.
    workload = wrap_jax_step(
        step,
        learner.backbone.dtype,
        None if config.fast.on else flop_count,
        micro_batch=learner.trainer.micro_batch,
        residency=training.residency,
    )
    return dataclasses.replace(workload, get_units_per_step=lambda: step_count, calibrate=calibrate)


def get_torch_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def prepare_torch_model(model: Any, mode: str) -> None:
    """Moves it to its device. `mode` is "eager", "compiled", or "graphed" to add CUDA graphs."""
    import torch

    torch.backends.cudnn.benchmark = True
    model.to(get_torch_device())
    if mode != "eager":
        model.compile(mode={"compiled": "default", "graphed": "reduce-overhead"}[mode])


def wrap_torch_step(step: Callable[[], object], *libraries: str) -> Workload:
    import torch

    device, events = get_torch_device(), []

    def dispatch_step() -> None:
        """The host leads by one step. With CUDA graphs, it could queue minutes of work."""
        step()
        events.append(torch.cuda.current_stream().record_event())
        if len(events) > 1:
            events.pop(0).synchronize()

    versions = {name: importlib.metadata.version(name) for name in ("torch", *libraries)}
    return Workload(
        dispatch_step if device == "cuda" else step,
        getattr(torch, device).synchronize,
        {"platform": device} | versions,
        lambda: torch.cuda.max_memory_allocated() if device == "cuda" else None,
        release_memory=torch.cuda.empty_cache,
    )
