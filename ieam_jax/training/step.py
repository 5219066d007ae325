"""The train state and the train step, as pure functions."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from ieam_jax.runtime import devices
from ieam_jax.runtime.parallel import compile_data_parallel
from ieam_jax.training import device_tables, fsdp, lora
from ieam_jax.weights.backbone import Variables

Metrics = dict[str, Array]


@flax.struct.dataclass
class TrainState:
    step: Array  # Also the offset in the input stream.
    params: Any
    batch_stats: Any  # Empty unless the network has batch norm.
    opt_state: Any
    key_data: Array  # Each step's key derives from this and `step`.

    @property
    def variables(self) -> Variables:
        return {"params": lora.merge_adapters(self.params), "batch_stats": self.batch_stats}


@dataclasses.dataclass(frozen=True)
class Trainer:
    """What a task gives the engine.

    Attributes:
        preprocess_fn: turns a device's shard of a batch, the step's key and the device's index into
            arrays with one row per image that goes through the network.
        loss_fn: maps Flax variables and a slice of those rows to a loss, metrics and new batch
            statistics. Averaged over slices and devices, they must be the whole batch's values.
        micro_batch: the rows in a slice. It must be all of them if the rows affect each other.
        frozen: the backbone's parts that get no gradient and no optimizer state.
        lora_rank: if given, adapters of this rank are trained instead of the backbone.
        clip_norm: the maximum norm of all gradients together.
        specs: how each array of the state is split over the devices, if any is.
        gathers_blocks: whether `loss_fn` takes a ViT's blocks as shards (`fsdp.shard_blocks`).
        select_fn: builds a device's shard of a batch from its shards of the resident examples and
            of one step's selections.
    """

    preprocess_fn: Callable[[Any, Array, Array], Any]
    loss_fn: Callable[[Variables, Any], tuple[Array, Metrics, Any]]
    optimizer: optax.GradientTransformation
    micro_batch: int
    frozen: tuple[str, ...] = ()
    lora_rank: int | None = None
    clip_norm: float | None = None
    specs: TrainState | None = None
    gathers_blocks: bool = False
    select_fn: Callable[[Any, Any], Any] = device_tables.take_rows

    def init(self, variables: Mapping[str, Any], key: Array) -> TrainState:
        params, batch_stats = variables["params"], variables.get("batch_stats", {})
        if self.lora_rank:
            arguments = params["backbone"], self.frozen, self.lora_rank, jax.random.split(key)[0]
            params = params | {lora.KEY: lora.init_adapters(*arguments)}
        step, opt_state = (
            jnp.zeros((), jnp.int32),
            self.optimizer.init(self.select_trainable(params)),
        )
        return TrainState(step, params, batch_stats, opt_state, jax.random.key_data(key))

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """One update, as seen by one device on `devices.AXIS`."""
        key = jax.random.fold_in(jax.random.wrap_key_data(state.key_data), state.step)
        examples = self.preprocess_fn(batch, key, lax.axis_index(devices.AXIS))
        gradients, *auxiliary = self._compute_gradients(state, examples)
        metrics, batch_stats = lax.pmean(auxiliary, devices.AXIS)
        if self.specs:
            gradients = fsdp.average_gradients(gradients, self.select_trainable(self.specs.params))
        elif lax.axis_size(devices.AXIS) > 1:  # A CPU would copy the gradients even for one device.
            gradients = lax.pmean(gradients, devices.AXIS)
        if self.clip_norm:
            specs = self.select_trainable(self.specs.params) if self.specs else None
            norm = fsdp.compute_norm(gradients, specs)
            gradients = optax.tree.scale(
                self.clip_norm / jnp.maximum(norm, self.clip_norm), gradients
            )
        trainable = self.select_trainable(state.params)
        updates, opt_state = self.optimizer.update(gradients, state.opt_state, trainable)
        params = _merge_params(state.params, optax.apply_updates(trainable, updates))
        return TrainState(state.step + 1, params, batch_stats, opt_state, state.key_data), metrics

    def steps(self, state: TrainState, plan: tuple[Any, Any, Array]) -> tuple[TrainState, Metrics]:
        """Several updates from examples that are sharded over the devices.

        `plan` holds the examples, selections with a column per step, and the first and
        past-the-last column to take. Metrics get a step axis, which starts at the first step.
        """
        examples, selections, (start, stop) = plan

        @jax.jit  # Traced once, for both the shapes and the loop.
        def run_step(column: Array, state: TrainState) -> tuple[TrainState, Metrics]:
            batch = self.select_fn(examples, jax.tree.map(lambda x: x[:, column], selections))
            return self.step(state, batch)

        def body(column: Array, carry: tuple[TrainState, Metrics]) -> tuple[TrainState, Metrics]:
            state, metrics = run_step(column, carry[0])
            log = jax.tree.map(lambda log, x: log.at[column - start].set(x), carry[1], metrics)
            return state, log

        column_count = jax.tree.leaves(selections)[0].shape[1]
        shapes = jax.eval_shape(run_step, start, state)[1]
        log = jax.tree.map(lambda x: jnp.zeros(column_count, x.dtype), shapes)
        return lax.fori_loop(start, stop, body, (state, log))

    def compile(self, strategy: str, *, multi_step: bool = False) -> Any:
        """`step`, or `steps`, on all devices. It consumes the state passed in."""
        function: Any = self.steps if multi_step else self.step
        return compile_data_parallel(function, strategy, state=self.specs or devices.REPLICATED)

    def select_trainable(self, params: Any) -> Any:
        backbone = {name: x for name, x in params["backbone"].items() if name not in self.frozen}
        return params | {"backbone": {} if self.lora_rank else backbone}

    def _compute_gradients(self, state: TrainState, examples: Any) -> tuple[Any, Metrics, Any]:
        def compute_loss(trainable: Any, rows: Any) -> tuple[Array, tuple[Metrics, Any]]:
            params = _merge_params(state.params, trainable)
            if self.specs:
                specs = self.specs.params
                specs = fsdp.exclude_blocks(specs) if self.gathers_blocks else specs
                params = fsdp.all_gather_params(params, specs)
            variables = dataclasses.replace(state, params=params).variables
            loss, metrics, batch_stats = self.loss_fn(variables, rows)
            return loss, ({"loss": loss, **metrics}, batch_stats)

        @jax.jit  # Traced once, for both the shapes and the loop below.
        def compute_slice_gradients(rows: Any) -> tuple[Any, Metrics, Any]:
            gradients, auxiliary = jax.grad(compute_loss, has_aux=True)(
                self.select_trainable(state.params), rows
            )
            return gradients, *auxiliary

        count = len(jax.tree.leaves(examples)[0]) // self.micro_batch
        if count == 1:
            return compute_slice_gradients(examples)
        slices = jax.tree.map(lambda x: x.reshape(count, self.micro_batch, *x.shape[1:]), examples)
        shapes = jax.eval_shape(compute_slice_gradients, jax.tree.map(lambda x: x[0], slices))
        sums, _ = lax.scan(
            lambda sums, rows: (jax.tree.map(jnp.add, sums, compute_slice_gradients(rows)), None),
            jax.tree.map(jnp.zeros_like, shapes),
            slices,
        )
        return jax.tree.map(lambda total: total / count, sums)


def _merge_params(params: Any, trainable: Any) -> Any:
    return trainable | {"backbone": params["backbone"] | trainable["backbone"]}
