"""Low-rank adaptation (Hu et al.) of a transformer's query and value projections."""

from collections.abc import Container
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ieam_jax.models.initializers import torch_uniform
from ieam_jax.utils.vectors import matmul

KEY = "lora"  # Beside "backbone" in the parameters of a train state, and in no saved model.
_PROJECTIONS = ("query", "value")


def init_adapters(backbone: Any, frozen: Container[str], rank: int, key: Array) -> Any:
    """As in PEFT, "up" starts at zero, so the network starts unchanged."""
    blocks = sorted(x for x in backbone if x.startswith("block_") and x not in frozen)
    adapters: dict[str, Any] = {block: {} for block in blocks}
    for block, keys in zip(blocks, jax.random.split(key, (len(blocks), 2)), strict=True):
        for name, down_key in zip(_PROJECTIONS, keys, strict=True):
            inputs, outputs = backbone[block][name]["kernel"].shape
            down = torch_uniform(inputs)(down_key, (inputs, rank))
            adapters[block][name] = {"down": down, "up": jnp.zeros((rank, outputs))}
    return adapters


def merge_adapters(params: Any) -> Any:
    """The parameters of a plain network that computes the same."""
    if KEY not in params:
        return params
    backbone = jax.tree.map(lambda x: x, params["backbone"])  # Copies the dictionaries.
    for block, adapters in params[KEY].items():
        for name, factors in adapters.items():
            backbone[block][name]["kernel"] += matmul(factors["down"], factors["up"])
    return {name: x for name, x in params.items() if name != KEY} | {"backbone": backbone}
