"""A model with its compiled train step and initial state. Runs and benchmarks both start here."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from ieam_jax.config.schema import Config
from ieam_jax.runtime import devices
from ieam_jax.training import fsdp
from ieam_jax.training.step import Trainer, TrainState
from ieam_jax.weights.backbone import Backbone, Variables


class Learner:
    """`model` holds the backbone's network under the name "backbone"."""

    def __init__(
        self, config: Config, backbone: Backbone, model: nn.Module, trainer: Trainer
    ) -> None:
        self.backbone, self._seed = backbone, config.seed
        gathers_blocks = getattr(model.backbone, "wrap_block", None) is not None
        # Only the step passes shards to the blocks.
        self.model = model.clone(backbone=backbone.network)
        self.trainer = dataclasses.replace(
            trainer,
            frozen=backbone.frozen_parameter_names,
            lora_rank=config.model.lora_rank,
            clip_norm=config.optimizer.clip_norm,
            gathers_blocks=gathers_blocks,
        )
        if config.train.strategy == "fsdp":
            specs = fsdp.get_specs(jax.eval_shape(self._init, None))
            self.trainer = dataclasses.replace(self.trainer, specs=specs)
        self._shardings = devices.get_shardings(self.trainer.specs or devices.REPLICATED)
        self.step = self.trainer.compile(config.train.strategy)
        self.steps = self.trainer.compile(config.train.strategy, multi_step=True)

    def init_state(self, pretrained: Variables | None = None) -> TrainState:
        """A state on all devices. The backbone is random unless its variables are given."""
        return jax.jit(self._init, out_shardings=self._shardings)(pretrained)

    def get_state_shapes(self) -> TrainState:
        """With each array's sharding."""
        shapes = jax.eval_shape(self._init, None)
        return jax.tree.map(
            lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
            shapes,
            jax.tree.broadcast(self._shardings, shapes),
        )

    def _init(self, pretrained: Variables | None) -> TrainState:
        init_key, train_key = jax.random.split(jax.random.key(self._seed))
        image = jnp.zeros((1, self.backbone.image_size, self.backbone.image_size, 3))
        variables: Any = self.model.init(init_key, image, train=False)
        for collection, values in (pretrained or {}).items():
            variables[collection]["backbone"] = values
        return self.trainer.init(variables, train_key)
