"""What a zero-shot run keeps on the devices: its images, or the frozen blocks' output for them."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ieam_jax import hosts
from ieam_jax.config.zero_shot_schema import ANGLES, ZeroShotConfig
from ieam_jax.runtime import devices, targets
from ieam_jax.runtime.parallel import compile_data_parallel
from ieam_jax.training import batch_sizes, device_tables
from ieam_jax.training.batch_sizes import get_micro_batch_size
from ieam_jax.utils.console import logger
from ieam_jax.weights.backbone import Backbone, Variables, select_backbone_variables
from ieam_jax.zsl import rotation
from ieam_jax.zsl.batches import BatchSizes

_MIN_CHUNK_SIZE = 32
# A row costs about as much as one later use saves, and the final stage may turn out shorter.
_MIN_USES_PER_ROW = 1.25

LoadPixels = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class PixelTable:
    """A row per image. The first `rotated_count` images are those that the rotation task uses."""

    config: ZeroShotConfig
    backbone: Backbone
    image_count: int
    rotated_count: int

    name = "pixels"
    description = "the training images"

    @functools.cached_property
    def first_rows(self) -> np.ndarray:
        """The index of each image's first row, followed by the row count."""
        return np.cumsum([0, *self._count_variants()], dtype=np.int32)

    @functools.cached_property
    def shape(self) -> jax.ShapeDtypeStruct:
        row_count = int(self.first_rows[-1])
        return device_tables.get_table_shape(row_count, self._get_row_shape(), self._chunk_size)

    @property
    def bytes_per_device(self) -> int:
        return self.shape.size * self.shape.dtype.itemsize // devices.get_device_count()

    def count_uses(self, step_count: int) -> int:
        sizes = BatchSizes.from_config(self.config)
        return step_count * (sizes.labelled + sizes.unlabelled)

    def build(self, load_pixels: LoadPixels, variables: Variables) -> dict[str, Array]:
        """`load_pixels` maps image indices to uint8 images. `variables` are the model's."""
        gib = self.bytes_per_device / 2**30
        logger.info(f"Keeping {self.description} in memory: {gib:.2f} GiB per device.")

        def load(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rows = np.minimum(rows, self.first_rows[-1] - 1)
            images = np.searchsorted(self.first_rows, rows, side="right") - 1
            distinct, inverse = np.unique(images, return_inverse=True)
            return load_pixels(distinct)[inverse], (rows - self.first_rows[images]).astype(np.int32)

        compute_fn = self._compile(variables)
        return {
            self.name: device_tables.build_table(self.shape, self._chunk_size, load, compute_fn)
        }

    @property
    def _chunk_size(self) -> int:
        return _MIN_CHUNK_SIZE

    def _count_variants(self) -> np.ndarray:
        return np.ones(self.image_count, int)

    def _get_row_shape(self) -> jax.ShapeDtypeStruct:
        size = self.backbone.image_size
        return jax.ShapeDtypeStruct((size, size, 3), jnp.uint8)

    def _compile(self, variables: Variables) -> Callable[[tuple[Array, Array]], Array]:
        return lambda chunk: chunk[0]


class TokenTable(PixelTable):
    """A row per image and variant (see `rotation.orient_images`): the frozen blocks' output."""

    name = "tokens"
    description = "the frozen blocks' outputs"

    def count_uses(self, step_count: int) -> int:
        return step_count * self.config.train.batch_size

    @property
    def _chunk_size(self) -> int:
        micro_batch = get_micro_batch_size(self.config, self.backbone)
        return micro_batch * math.ceil(_MIN_CHUNK_SIZE / micro_batch)

    def _count_variants(self) -> np.ndarray:
        angle_counts = np.where(np.arange(self.image_count) < self.rotated_count, ANGLES, 1)
        return angle_counts * rotation.count_flips(self.config.data.flip)

    def _get_row_shape(self) -> jax.ShapeDtypeStruct:
        def compute_row(image: Array) -> Array:
            variables = self.backbone.init_variables(jax.random.key(0))
            return self._compute_tokens(variables, image[None])[0]

        return jax.eval_shape(compute_row, super()._get_row_shape())

    def _compute_tokens(self, variables: Variables, images: Array) -> Array:
        block_count = self.backbone.frozen_block_count
        return self.backbone.apply_network(variables, images, stop_block=block_count)

    def _compile(self, variables: Variables) -> Callable[[tuple[Array, Array]], Array]:
        micro_batch = get_micro_batch_size(self.config, self.backbone)

        def compute(variables: Variables, chunk: tuple[Array, Array]) -> Array:
            images = rotation.orient_images(*chunk, flip=self.config.data.flip)
            slices = images.reshape(-1, micro_batch, *images.shape[1:])
            tokens = lax.map(functools.partial(self._compute_tokens, variables), slices)
            return tokens.reshape(-1, *tokens.shape[2:])

        params = select_backbone_variables(variables)["params"]
        names = self.backbone.frozen_parameter_names
        frozen = hosts.all_gather({"params": {x: params[x] for x in names if x in params}})
        return functools.partial(
            compile_data_parallel(compute, self.config.train.strategy),
            jax.device_put(frozen, devices.get_shardings(local=True)),
        )


def choose_table(
    config: ZeroShotConfig,
    backbone: Backbone,
    image_count: int,
    rotated_count: int,
    step_count: int,
) -> PixelTable | None:
    """The table that saves a run of `step_count` steps the most time, or None to stream."""
    micro_batch = get_micro_batch_size(config, backbone)
    candidates: list[PixelTable] = []
    if backbone.frozen_block_count and not config.augment.is_on:
        candidates.append(TokenTable(config, backbone, image_count, rotated_count))
    if not targets.is_cpu():  # A CPU has no transfer to save.
        candidates.append(PixelTable(config, backbone, image_count, rotated_count))
    budget_bytes = batch_sizes.get_table_budget_bytes(config, backbone, micro_batch)
    for table in candidates:
        is_reused = table.count_uses(step_count) >= _MIN_USES_PER_ROW * table.first_rows[-1]
        # Hosts may differ in memory, and must run the same program.
        if is_reused and not hosts.reduce_any(table.bytes_per_device > budget_bytes)[0]:
            return table
    return None
