"""A CLIP or SigLIP checkpoint on the Hub or in a directory. It needs no ported copy."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from ieam_jax.errors import UserError
from ieam_jax.models.towers import ImageTower, TextTower, Tower
from ieam_jax.models.transformer import ACTIVATIONS
from ieam_jax.utils import files
from ieam_jax.weights import hub
from ieam_jax.weights.backbone import Variables
from ieam_jax.weights.dual_encoders import layouts
from ieam_jax.weights.dual_encoders.tensors import convert_tower
from ieam_jax.weights.timm_checkpoint import check_tensors, open_checkpoint

_ADVICE = "Give a CLIP or SigLIP model with two transformer towers and one safetensors file."


@dataclasses.dataclass(frozen=True)
class DualEncoderCheckpoint:
    source: Path | hub.Repository

    @classmethod
    def from_name(cls, name: str) -> Self:
        """From a directory, its weights file, `OWNER/NAME` or an `hf-hub:` name."""
        if (path := Path(name).expanduser()).exists():
            return cls(path.absolute() if path.is_dir() else path.absolute().parent)
        with contextlib.suppress(UserError):
            if repository := hub.parse_repository(name if ":" in name else f"hf-hub:{name}"):
                return cls(repository)
        raise UserError(f"{name} is neither a directory nor a Hub name of the form OWNER/NAME.")

    def get_file(self, name: str) -> Path:
        if isinstance(self.source, hub.Repository):
            return hub.download_file(self.source, name)
        if not (self.source / name).is_file():
            raise UserError(f"{self.source} has no {name}. {_ADVICE}")
        return self.source / name

    def read_json(self, name: str) -> dict[str, Any]:
        return files.read_json(self.get_file(name))

    @functools.cached_property
    def config_name(self) -> str:
        """Raises a `UserError` if this is no such checkpoint."""
        try:
            model_type = self.read_json(layouts.TRANSFORMERS_CONFIG).get("model_type")
            if model_type in layouts.MODEL_TYPES:
                return layouts.TRANSFORMERS_CONFIG
            error = UserError(f"{self.source} has the model_type {model_type}. {_ADVICE}")
        except UserError as read_error:
            error = read_error
        with contextlib.suppress(UserError):
            return self.get_file(layouts.OPEN_CLIP_CONFIG).name
        raise error

    @functools.cached_property
    def layout(self) -> layouts.Layout:
        is_open_clip = self.config_name == layouts.OPEN_CLIP_CONFIG
        parse = layouts.parse_open_clip if is_open_clip else layouts.parse_transformers
        try:
            layout = parse(self.read_json)
        except layouts.UnsupportedError as error:
            raise UserError(f"{self.source} is not supported: {error}.") from None
        if unknown := {layout.image.activation, layout.text.activation} - ACTIVATIONS.keys():
            raise UserError(f"{self.source} is not supported: it uses {unknown.pop()}.")
        return layout

    @functools.cached_property
    def identity(self) -> str:
        """It changes with the weights' file, without reading it."""
        status = self._weights_path.stat()
        file = str(self._weights_path.resolve()), status.st_size, status.st_mtime_ns
        return files.digest_json([file, dataclasses.asdict(self.layout)])

    @functools.cached_property
    def image_tower(self) -> ImageTower:
        with self._read_shapes("image") as shapes:
            patch_size = math.isqrt(shapes["patches.kernel"][0] // 3)
            tower = ImageTower(
                **self._get_fields(shapes, self.layout.image),
                patch_size=patch_size,
                image_size=shapes["positions"][0] * patch_size,
                resize_method=self.layout.resize_method,
            )
        images = jnp.zeros((1, tower.image_size, tower.image_size, 3))
        self._check_shapes(shapes, tower, images, train=False)
        return tower

    @functools.cached_property
    def text_tower(self) -> TextTower:
        with self._read_shapes("text") as shapes:
            tower = TextTower(
                **self._get_fields(shapes, self.layout.text),
                vocabulary_size=shapes["tokens"][0],
                context_length=shapes["positions"][0],
            )
        self._check_shapes(shapes, tower, np.zeros((1, 1), int), np.ones(1, int))
        return tower

    def load_variables(self, tower: str) -> Variables:
        with open_checkpoint(self._weights_path) as file:

            def get_tensor(name: str) -> np.ndarray:
                return file.get_tensor(name).astype(np.float32, copy=False)

            return {"params": convert_tower(tower, file.offset_keys(), get_tensor)}

    def read_logit_scale(self) -> float:
        """What the model multiplied its cosines by in training."""
        with open_checkpoint(self._weights_path) as file:
            return math.exp(file.get_tensor("logit_scale").item())

    @functools.cached_property
    def _weights_path(self) -> Path:
        return self.get_file(self.layout.weights_file)

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        with open_checkpoint(self._weights_path) as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}

    @contextlib.contextmanager
    def _read_shapes(self, tower: str) -> Iterator[dict[str, tuple[int, ...]]]:
        """Yields the parameters' shapes by path, and reports a lookup of one that is missing."""
        params = convert_tower(tower, self._shapes, lambda x: np.broadcast_to(0, self._shapes[x]))
        try:
            yield {name: x.shape for name, x in traverse_util.flatten_dict(params, sep=".").items()}
        except KeyError as error:
            raise UserError(
                f"The {tower} tower of {self.source} lacks {error}. {_ADVICE}"
            ) from None

    def _get_fields(
        self, shapes: dict[str, Any], settings: layouts.TowerSettings
    ) -> dict[str, Any]:
        width, mlp_width = shapes["block_0.mlp_in.kernel"]
        return dataclasses.asdict(settings) | {
            "width": width,
            "depth": sum(name.endswith("attention_norm.scale") for name in shapes),
            "mlp_width": mlp_width,
            "output_width": shapes.get("projection.bias", (width,))[0],
            "is_siglip": not any(name.endswith("class_embedding") for name in self._shapes),
        }

    def _check_shapes(
        self, shapes: dict[str, Any], tower: Tower, *args: Any, **kwargs: Any
    ) -> None:
        """All blocks are alike, and tracing one is quicker."""
        init = functools.partial(tower.clone(depth=1).init, **kwargs)
        params = jax.eval_shape(init, jax.random.key(0), *args)["params"]
        params |= {f"block_{index}": params["block_0"] for index in range(tower.depth)}
        expected = {
            name: x.shape for name, x in traverse_util.flatten_dict(params, sep=".").items()
        }
        check_tensors(f"{self.source} has an unsupported architecture", shapes, expected, _ADVICE)
