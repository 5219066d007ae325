"""Compiles the shipped steps for NVIDIA GPUs that are not attached."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
from jax import Array, lax
from jax.experimental import topologies

from ieam_jax.config.schema import Config
from ieam_jax.kernels.attention import cudnn
from ieam_jax.runtime import devices, targets
from ieam_jax.tools import synthetic
from ieam_jax.weights.initial import create_backbone

DEFAULT_MEMORY_FRACTION = 0.75  # Of XLA_PYTHON_CLIENT_MEM_FRACTION.
ATTENTION_STAND_IN = (
    "cuDNN attention needs a driver to compile. Its stand-in multiplies query, key and value "
    "elementwise between optimization barriers, and its backward pass also reads the output. "
    "That leaves out attention's matmuls, its softmax, and cuDNN's statistics and workspace."
)


@dataclasses.dataclass(frozen=True)
class Gpu:
    name: str
    compute_capability: tuple[int, int]
    core_count: int
    fpus_per_core: int
    clock_rate_ghz: float
    device_memory_size: int
    memory_bandwidth: int
    l2_cache_size: int
    threads_per_core_limit: int
    shared_memory_per_core: int
    shared_memory_per_block_optin: int

    @property
    def memory_limit_bytes(self) -> int:
        return int(DEFAULT_MEMORY_FRACTION * self.device_memory_size)

    def format_target_config(self) -> str:
        """XLA's GpuTargetConfigProto as text. The numeric attributes are named as its fields."""
        fields = dataclasses.asdict(self) | _COMMON_LIMITS
        name, (major, minor) = fields.pop("name"), fields.pop("compute_capability")
        device_info = " ".join(f"{field}: {value}" for field, value in fields.items())
        return (
            f'platform_name: "CUDA" device_description_str: "{name}" '
            "runtime_version { major: 13 minor: 2 } dnn_version_info { major: 9 minor: 28 } "
            f"gpu_device_info {{ {device_info} "
            f"cuda_compute_capability {{ major: {major} minor: {minor} }} }}"
        )


_COMMON_LIMITS = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
H100 = Gpu(
    name="NVIDIA H100 80GB HBM3",
    compute_capability=(9, 0),
    core_count=132,
    fpus_per_core=128,
    clock_rate_ghz=1.98,
    device_memory_size=84_929_347_584,
    memory_bandwidth=3_352_320_000_000,
    l2_cache_size=50 * 2**20,
    threads_per_core_limit=2048,
    shared_memory_per_core=228 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
)
T4 = Gpu(
    name="Tesla T4",
    compute_capability=(7, 5),
    core_count=40,
    fpus_per_core=64,
    clock_rate_ghz=1.59,
    device_memory_size=15 * 2**30,  # What remains of 16 GB with ECC.
    memory_bandwidth=320_000_000_000,
    l2_cache_size=4 * 2**20,
    threads_per_core_limit=1024,
    shared_memory_per_core=64 * 2**10,
    shared_memory_per_block_optin=64 * 2**10,
)


def has_cuda_plugin() -> bool:
    return importlib.util.find_spec("jax_cuda13_plugin") is not None


@contextlib.contextmanager
def target_gpu(gpu: Gpu, device_count: int = 1) -> Iterator[None]:
    """Makes the package build its steps for `device_count` compile-only devices."""
    jax.config.update("jax_platforms", "cpu")  # An attached GPU must not change the estimate.
    jax.devices()  # Plugins are discovered with the first backend.
    topology = topologies.get_topology_desc(
        platform="cuda", topology=f"1x1x{device_count}", target_config=gpu.format_target_config()
    )
    with (
        targets.cross_compile(topology.devices, gpu.memory_limit_bytes),
        mock.patch.object(cudnn, "call_cudnn", lambda *inputs, **_: attend_stand_in(*inputs)),
    ):
        yield


def _multiply_inputs(query: Array, key: Array, value: Array) -> Array:
    context = key * value
    return query * (context if key.shape == query.shape else context.sum(axis=1, keepdims=True))


@jax.custom_vjp
def attend_stand_in(query: Array, key: Array, value: Array) -> Array:
    """Has the memory traffic of a fused attention kernel. See `ATTENTION_STAND_IN`."""
    inputs = lax.optimization_barrier((query, key, value))
    return lax.optimization_barrier(_multiply_inputs(*inputs))


def _attend_forward(*inputs: Array) -> tuple[Array, tuple]:
    inputs = lax.optimization_barrier(inputs)
    output = attend_stand_in(*inputs)
    return output, (inputs, output)


def _attend_backward(residuals: tuple, cotangent: Array) -> tuple[Array, ...]:
    (inputs, output), cotangent = lax.optimization_barrier((residuals, cotangent))
    return lax.optimization_barrier(jax.vjp(_multiply_inputs, *inputs)[1](cotangent + output))


attend_stand_in.defvjp(_attend_forward, _attend_backward)


def _to_abstract(arrays: Any, sharding: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays)


def trace_train_step(config: Config) -> tuple[jax.stages.Traced, int]:
    """What a run on CUB dispatches, and the number of images in one step of it."""
    training = synthetic.build_training(config, abstract=True)
    # A lowered program no longer has its jaxpr, so the feed's call of `lower` only traces.
    tracing_learner = SimpleNamespace(
        get_state_shapes=training.learner.get_state_shapes,
        step=SimpleNamespace(lower=training.learner.step.trace),
        steps=SimpleNamespace(lower=training.learner.steps.trace),
    )
    return training.feed.lower(tracing_learner), config.train.batch_size


def trace_inference_step(config: Config) -> tuple[jax.stages.Traced, int]:
    """The backbone's features of one batch, and the number of images in it."""
    from ieam_jax.inference.batched import Inference

    backbone = create_backbone(config)
    inference = Inference(backbone.compute_features, backbone, backbone.get_preprocessor("stretch"))
    shape = inference.max_batch_size, backbone.image_size, backbone.image_size, 3
    images = jax.ShapeDtypeStruct(shape, "uint8", sharding=devices.get_batch_sharding(local=True))

    def init_variables(images: Array) -> Any:
        return inference.put_on_devices(
            backbone.network.init(jax.random.key(0), images[:1], train=False)
        )

    variables = _to_abstract(
        jax.eval_shape(init_variables, images), devices.get_shardings(local=True)
    )
    return inference.apply.trace(variables, images), inference.max_batch_size


def get_peak_bytes(compiled: jax.stages.Compiled) -> int:
    """Of one device, as the compiler assigns buffers. Donated arguments count once."""
    memory = compiled.memory_analysis()
    allocated = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return allocated - memory.alias_size_in_bytes + memory.temp_size_in_bytes
