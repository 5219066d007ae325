"""Fully sharded data parallelism: each device keeps a shard of every matrix and of its moments."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from ieam_jax.config.schema import Config
from ieam_jax.runtime import devices
from ieam_jax.runtime.devices import AXIS, REPLICATED
from ieam_jax.weights.backbone import Backbone

# Substrings of the primitives that the backward pass does not repeat: matmuls and fused kernels.
_SAVED_PRIMITIVES = ("dot", "pallas_call", "mpmd_map", "ffi_call")


def get_specs(shapes: Any) -> Any:
    """Shards each array along its longest axis that divides evenly. Vectors are replicated."""

    def get_spec(x: Any) -> PartitionSpec:
        even = [axis for axis, size in enumerate(x.shape) if size % devices.get_device_count() == 0]
        if x.ndim < 2 or not even:
            return REPLICATED
        return PartitionSpec(*[None] * max(even, key=x.shape.__getitem__), AXIS)

    return jax.tree.map(get_spec, shapes)


def all_gather_params(shards: Any, specs: Any, dtype: DTypeLike = jnp.float32) -> Any:
    """Sends the shards as `dtype`. The gradient gives each device the fp32 sum for its shard."""

    def gather(x: Array, spec: PartitionSpec) -> Array:
        return x if spec == REPLICATED else _all_gather(x, len(spec) - 1, dtype)

    return jax.tree.map(gather, shards, specs)


def average_gradients(gradients: Any, specs: Any) -> Any:
    """The mean over the devices, of gradients that were taken through `all_gather_params`."""

    def average(x: Array, spec: PartitionSpec) -> Array:
        return lax.pmean(x, AXIS) if spec == REPLICATED else x / lax.axis_size(AXIS)

    return jax.tree.map(average, gradients, specs)


def compute_norm(shards: Any, specs: Any | None) -> Array:
    """Of all arrays together. Without `specs`, each device has all of each."""

    def sum_squares(x: Array, spec: PartitionSpec = REPLICATED) -> Array:
        total = jnp.square(x).sum()
        return total if spec == REPLICATED else lax.psum(total, AXIS)

    totals = jax.tree.map(sum_squares, shards, *[specs] * (specs is not None))
    return jnp.sqrt(sum(jax.tree.leaves(totals)))


def shard_blocks(config: Config, backbone: Backbone) -> nn.Module:
    """The network. Under fsdp, a transformer's blocks gather their shards only while they run."""
    network = backbone.network
    if config.train.strategy != "fsdp" or not backbone.has_field("wrap_block"):
        return network
    if config.model.lora_rank:  # Adapters merge with whole matrices.
        return network
    specs = get_specs(backbone.get_variable_shapes()["params"]["block_0"])

    def wrap_block(block_class: Any) -> Any:
        def call(block: nn.Module, x: Array, *arguments: Any) -> Any:
            # The barrier makes the gather wait for the block's input, so XLA cannot hoist it.
            shards, x = lax.optimization_barrier((block.variables["params"], x))
            # The block rounds its matrices to this dtype in any case.
            params = all_gather_params(shards, specs, network.dtype)
            unbound = block_class(**{name: getattr(block, name) for name in fields}, parent=None)
            return unbound.apply({"params": params}, x, *arguments)

        fields = [x for x in block_class.__dataclass_fields__ if x not in ("parent", "name")]
        sharded: Any = type(block_class.__name__, (block_class,), {"__call__": call})
        return sharded if network.remat else nn.remat(sharded, policy=_is_saved)

    return network.clone(wrap_block=wrap_block)


def is_block(name: str) -> bool:
    return name.startswith("block_")


def exclude_blocks(specs: Any) -> Any:
    """The specs with which `all_gather_params` leaves a ViT's blocks to `shard_blocks`."""
    backbone = {
        name: jax.tree.map(lambda _: REPLICATED, part) if is_block(name) else part
        for name, part in specs["backbone"].items()
    }
    return specs | {"backbone": backbone}


def _is_saved(primitive: Any, /, *_: Any, **params: Any) -> bool:
    """Saving any other result could keep a gathered matrix, or a cast of it, alive."""
    if any(name in primitive.name for name in _SAVED_PRIMITIVES):
        return True
    # A function with a custom VJP reaches the policy as one primitive.
    equations = (x for value in params.values() for x in getattr(value, "eqns", ()))
    return any(_is_saved(x.primitive, **x.params) for x in equations)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _all_gather(shard: Array, axis: int, dtype: DTypeLike) -> Array:
    return lax.all_gather(shard.astype(dtype), AXIS, axis=axis, tiled=True).astype(shard.dtype)


_all_gather.defvjp(
    lambda shard, axis, dtype: (_all_gather(shard, axis, dtype), None),
    lambda axis, _, __, cotangent: (
        lax.psum_scatter(cotangent, AXIS, scatter_dimension=axis, tiled=True),
    ),
)
