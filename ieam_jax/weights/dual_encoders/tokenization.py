"""From texts to the token ids that a checkpoint's own library gives."""

import dataclasses
import string
from collections.abc import Sequence

import numpy as np
import tokenizers

from ieam_jax.errors import UserError
from ieam_jax.weights.dual_encoders.checkpoint import DualEncoderCheckpoint
from ieam_jax.weights.dual_encoders.layouts import Cleaning

_TOKENIZER_FILE = "tokenizer.json"
_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    cleaning: Cleaning
    context_length: int
    padding_id: int

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Ids that are padded or truncated to `context_length`, and their counts before padding."""
        ids, lengths = np.full((len(texts), self.context_length), self.padding_id, np.int32), []
        for row, text in zip(ids, texts, strict=True):
            tokens = self.backend.encode(self._clean(text)).ids
            if len(tokens) > len(row):
                tokens = tokens[: len(row) - 1] + tokens[-1:]  # The end token stays.
            row[: len(tokens)] = tokens
            lengths.append(len(tokens))
        return ids, np.array(lengths, np.int32)

    def _clean(self, text: str) -> str:
        if self.cleaning == "canonicalize":
            text = text.replace("_", " ")
        if self.cleaning != "lower":
            text = text.translate(_DELETE_PUNCTUATION)
        return " ".join(text.lower().split())


def load_tokenizer(checkpoint: DualEncoderCheckpoint) -> Tokenizer:
    source, layout = checkpoint, checkpoint.layout
    try:
        path = source.get_file(_TOKENIZER_FILE)
    except UserError:
        if not layout.tokenizer_repository:
            raise
        source = DualEncoderCheckpoint.from_name(layout.tokenizer_repository)
        path = source.get_file(_TOKENIZER_FILE)
    backend = tokenizers.Tokenizer.from_file(str(path))
    backend.no_padding()
    backend.no_truncation()
    tower, padding_id = checkpoint.text_tower, 0
    if tower.is_siglip:  # Without a mask, the padding is part of the input.
        token = source.read_json("tokenizer_config.json")["pad_token"]
        padding_id = backend.get_vocab()[token["content"] if isinstance(token, dict) else token]
    return Tokenizer(backend, layout.cleaning, tower.context_length, padding_id)
