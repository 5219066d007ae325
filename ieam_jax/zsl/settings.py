"""A feature head's settings: those of a config, and a search for better ones."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ieam_jax.config import zero_shot_schema
from ieam_jax.config.options import apply_options
from ieam_jax.zsl.heads import FeatureHead


def get_initial_settings(
    head_class: type[FeatureHead], config: zero_shot_schema.Head
) -> tuple[Any, dict[str, Sequence[object]]]:
    """The head's settings, and the search space of those that the config leaves open."""
    fixed = head_class.read_fields(config)
    settings: Any = apply_options(head_class.settings_class, "head", config.options, **fixed)
    space = head_class.search_space
    return settings, {name: space[name] for name in space if name not in fixed | config.options}


def search_settings[S](
    validate: Callable[[S], dict[str, float]],
    initial: S,
    space: Mapping[str, Sequence[object]],
    min_gain: float = 0,
) -> tuple[S, dict[str, float]]:
    """Coordinate ascent: changes one setting at a time, and keeps the change if H rises.

    It must rise by more than `min_gain`.
    """
    best: Any = initial
    validate = functools.cache(validate)
    for name, values in space.items():
        candidates = [best, *(dataclasses.replace(best, **{name: value}) for value in values)]
        gains = [validate(x)["harmonic"] - min_gain * (x is not best) for x in candidates]
        best = candidates[gains.index(max(gains))]
    return best, validate(best)
