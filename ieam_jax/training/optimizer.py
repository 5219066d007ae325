"""An optimizer with its own learning rate and L2 penalty for each part of a model."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ieam_jax.config.schema import Config, Optimizer, ParameterGroup
from ieam_jax.training import lora

_FINAL_FRACTION = 0.01  # Of the rate, at and past a cosine's horizon. Extended runs still learn.
_EMBEDDING = re.compile(r"patches|positions|class_\w+|register_tokens|input_norm")


def create_optimizer(config: Config, steps_per_epoch: int) -> optax.GradientTransformation:
    """For parameters whose top-level keys are the parameter groups of `config.optimizer`."""
    settings = config.optimizer
    transformations = {
        name: _create_transformation(
            settings, group, create_schedule(config, group.rate, steps_per_epoch)
        )
        for name, group in sorted(settings)
        if isinstance(group, ParameterGroup)
    }
    optimizer = optax.partition(
        transformations, lambda params: {x: "backbone" if x == lora.KEY else x for x in params}
    )
    if settings.layer_decay == 1:  # Stored checkpoints have this structure.
        return optimizer
    return optax.chain(optimizer, _scale_by_depth(settings.layer_decay))


def get_horizon(config: Config) -> tuple[int, int | None]:
    """A cosine's length in epochs, and its cap in steps."""
    settings = config.optimizer
    if settings.horizon_epochs is None and settings.horizon_steps is None:
        return config.train.epochs, config.train.steps
    return settings.horizon_epochs or 2**31, settings.horizon_steps


def create_schedule(config: Config, rate: float, steps_per_epoch: int) -> optax.Schedule:
    settings = config.optimizer
    period, factor = (settings.decay_epoch or 0) * steps_per_epoch, settings.decay_factor
    if settings.schedule == "step":
        decayed = optax.exponential_decay(rate, period, factor, staircase=True)
    else:
        decayed = optax.piecewise_constant_schedule(rate, {period: factor} if period else {})
    epochs, steps = get_horizon(config)
    horizon, warmup = min(epochs * steps_per_epoch, steps or 2**31 - 1), settings.warmup_steps
    cosine = optax.cosine_decay_schedule(1, max(horizon - warmup, 1), _FINAL_FRACTION)

    def get_rate(step: Any) -> Any:
        value = decayed(step)
        if settings.schedule == "cosine":
            value *= cosine(jnp.maximum(step - warmup, 0))
        return value * jnp.minimum((step + 1) / warmup, 1) if warmup else value

    return get_rate


def _create_transformation(
    settings: Optimizer, group: ParameterGroup, schedule: optax.Schedule
) -> optax.GradientTransformation:
    l2 = group.l2
    if settings.kind == "sgd":
        l2 += settings.weight_decay
        update = optax.sgd(schedule, settings.momentum or None, nesterov=True)
    elif settings.kind == "adamw":
        update = optax.adamw(schedule, weight_decay=settings.weight_decay, mask=_find_matrices)
    else:
        update = optax.adam(schedule)
    # As in PyTorch's Adam and SGD, and unlike AdamW, the penalty is added to the gradient.
    return optax.chain(optax.add_decayed_weights(l2) if l2 else optax.identity(), update)


def _find_matrices(params: Any) -> Any:
    """Biases, norms, tokens and positions do not decay."""
    return jax.tree.map_with_path(
        lambda path, x: x.ndim > 1 and not _EMBEDDING.fullmatch(path[-1].key), params
    )


def _scale_by_depth(decay: float) -> optax.GradientTransformation:
    """The last block has `decay` times the rate of what follows it, as in BEiT (Bao et al.)."""

    def scale_layers(layers: dict[str, Any]) -> dict[str, Any]:
        indices = {x: int(x.removeprefix("block_")) for x in layers if x.startswith("block_")}
        depth = max(indices.values(), default=-1) + 1
        indices |= {name: -1 for name in layers if _EMBEDDING.fullmatch(name)}
        return {
            name: optax.tree.scale(decay ** (depth - indices.get(name, depth)), updates)
            for name, updates in layers.items()
        }

    return optax.stateless(
        lambda updates, _: {
            name: scale_layers(x) if name in ("backbone", lora.KEY) else x
            for name, x in updates.items()  # type: ignore[union-attr]
        }
    )
