"""From classes in words to their text embeddings."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from ieam_jax.errors import UserError, format_truncated_list
from ieam_jax.inference.text_embeddings import embed_texts
from ieam_jax.utils.vectors import l2_normalize
from ieam_jax.weights.dual_encoders.checkpoint import DualEncoderCheckpoint

DEFAULT_PROMPTS = ("a photo of a {}.", "a close-up photo of the {}.", "{}")

_NEUTRAL_TEXTS = ("a photo.", "an image.")
_NUMBERING = re.compile(r"^(\d+[-._:) ]+)+(?=[^\W\d])")


def check_prompts(prompts: Sequence[str]) -> None:
    if isinstance(prompts, str) or not prompts or not all("{}" in prompt for prompt in prompts):
        raise UserError("Give a list of prompts, each with {} for the class: 'a photo of a {}.'")


def list_texts(classes: Mapping[str, str], prompts: Sequence[str]) -> list[str]:
    """Each class's prompts in turn. `classes` maps names to descriptions."""
    check_prompts(prompts)
    # Directories are often numbered. A number in only some names, as in "7 Up", is part of them.
    is_numbered = all(map(_NUMBERING.match, classes))
    words = [(_NUMBERING.sub("", x) if is_numbered else x).replace("_", " ") for x in classes]
    if is_numbered and len(set(words)) < len(words):
        words = [name.replace("_", " ") for name in classes]
    phrases = [", ".join(filter(None, pair)) for pair in zip(words, classes.values(), strict=True)]
    return [prompt.replace("{}", phrase) for phrase in phrases for prompt in prompts]


def embed_classes(
    checkpoint: DualEncoderCheckpoint, classes: Mapping[str, str], prompts: Sequence[str]
) -> tuple[Float[np.ndarray, "classes width"], Float[np.ndarray, "texts width"]]:
    """The mean direction of each class's texts, and those of texts that fit any image."""
    units = l2_normalize(embed_texts(checkpoint, [*_NEUTRAL_TEXTS, *list_texts(classes, prompts)]))
    neutral, units = np.split(units, [len(_NEUTRAL_TEXTS)])
    means = units.reshape(len(classes), len(prompts), -1).mean(axis=1)
    return l2_normalize(means, np.float32), neutral.astype(np.float32)


def check_distinct(targets: np.ndarray, names: Sequence[str], model: str) -> None:
    _, groups, sizes = np.unique(targets.round(5), axis=0, return_inverse=True, return_counts=True)
    if equal := [name for name, group in zip(names, groups, strict=True) if sizes[group] > 1]:
        raise UserError(
            f"{model} cannot tell {format_truncated_list(equal)} apart: its tokenizer drops or "
            "does not know the characters in which they differ. Use English words."
        )
