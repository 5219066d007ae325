"""A dual encoder's embeddings of texts, each computed once and then cached."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from ieam_jax.inference import row_cache
from ieam_jax.utils import console, files
from ieam_jax.utils.caches import get_cache_directory
from ieam_jax.weights.dual_encoders.checkpoint import DualEncoderCheckpoint
from ieam_jax.weights.dual_encoders.tokenization import load_tokenizer

_VERSION = 1  # It must change when the same text and weights come to give other embeddings.
_MAX_BATCH_SIZE, _BATCHES_PER_FILE = 32, 16
_LENGTH_MULTIPLE = 16  # So that few shapes are compiled.


def embed_texts(checkpoint: DualEncoderCheckpoint, texts: Sequence[str]) -> np.ndarray:
    """In fp32. If all are cached, neither the tokenizer nor the text tower is loaded."""

    def compute_rows(indices: np.ndarray) -> Iterator[np.ndarray]:
        batches = _compute_batches(checkpoint, [texts[index] for index in indices])
        tracked = console.track_batches("texts", batches, len(indices), " texts")
        return map(np.concatenate, itertools.batched(tracked, _BATCHES_PER_FILE))

    key = files.digest_json([_VERSION, checkpoint.identity])
    digests = [hashlib.sha256(text.encode()).digest() for text in texts]
    return row_cache.get_rows(get_cache_directory("texts") / key, digests, compute_rows)


def _compute_batches(checkpoint: DualEncoderCheckpoint, texts: list[str]) -> Iterator[np.ndarray]:
    tower, (ids, lengths) = checkpoint.text_tower, load_tokenizer(checkpoint).encode(texts)
    if not tower.is_siglip:  # Under the causal mask, padding has no effect.
        ids = ids[:, : -(-lengths.max() // _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE]
    variables, apply = jax.device_put(checkpoint.load_variables("text")), jax.jit(tower.apply)
    batch_count = -(-len(texts) // _MAX_BATCH_SIZE)
    size = -(-len(texts) // batch_count)
    for start in range(0, len(texts), size):
        rows = np.minimum(np.arange(start, start + size), len(texts) - 1)
        with jax.default_matmul_precision("highest"):
            embeddings = apply(variables, ids[rows], lengths[rows])
        yield np.asarray(embeddings)[: len(texts) - start]
