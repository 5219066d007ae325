"""A config's train step with random images, for measuring it without data or weights."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from ieam_jax.config.few_shot_schema import FewShotConfig
from ieam_jax.config.schema import Config
from ieam_jax.config.zero_shot_schema import ZeroShotConfig

if TYPE_CHECKING:  # A PyTorch process takes the same batches, and must not load JAX.
    from ieam_jax.training.feeds import Feed
    from ieam_jax.training.learner import Learner

# As in CUB.
SEEN_CLASSES, BASE_CLASSES, ATTRIBUTES = 150, 100, 312
TRAINVAL_IMAGES, BASE_IMAGES, CANVAS_SIDE = 7057, 5885, 500


def create_embeddings() -> np.ndarray:
    return np.random.default_rng(0).normal(size=(SEEN_CLASSES, ATTRIBUTES))


def create_batch(config: Config, size: int | None = None, side: int = 224) -> dict[str, np.ndarray]:
    """As the loader gives it. Few-shot training crops its images from squares of `side` pixels."""
    rng, size = np.random.default_rng(0), size or config.train.batch_size

    def create_images(count: int, side: int) -> np.ndarray:
        return rng.integers(256, size=(count, side, side, 3), dtype=np.uint8)

    def create_labels(count: int) -> np.ndarray:
        return rng.integers(BASE_CLASSES, size=count, dtype=np.int32)

    if not isinstance(config, ZeroShotConfig):
        shapes = np.full((size, 2), side, np.int32)
        return {"canvas": create_images(size, side), "shape": shapes, "labels": create_labels(size)}
    side, rotates = config.model.image_size or side, config.rotation.sources != "none"
    classes = create_labels(size // 2 if rotates else size)
    targets = create_embeddings()[classes].astype(np.float32)
    unlabelled_count = size // 2 // config.rotation.angle_count
    rotated = {"unlabelled": create_images(unlabelled_count, side)} if rotates else {}
    return {
        "images": create_images(len(classes), side),
        "labels": classes,
        "targets": targets,
        **rotated,
    }


def create_learner(config: Config) -> "Learner":
    from ieam_jax.fewshot import objective as few_shot
    from ieam_jax.runs.preparation import check_config
    from ieam_jax.weights.initial import create_backbone
    from ieam_jax.zsl import objective as zero_shot

    backbone = create_backbone(config)
    check_config(config, backbone)
    if isinstance(config, ZeroShotConfig):
        return zero_shot.create_learner(config, backbone, create_embeddings(), 1)
    assert isinstance(config, FewShotConfig)
    return few_shot.create_learner(config, backbone, BASE_CLASSES, 1)


@dataclasses.dataclass(frozen=True)
class Training:
    """What a run dispatches.

    To time it, take `step_count, inputs = feed.list_dispatches(0, n, n)[0]`, and repeat
    `state, metrics = feed.run(learner, state, inputs)` from `learner.init_state()`.

    Attributes:
        residency: what the devices keep: "pixels", "tokens" of the frozen blocks, or "none".
    """

    learner: "Learner"
    feed: "Feed"
    residency: str

    def lower(self) -> Any:
        """The dispatched program. A resident feed's has one loop, with a step per iteration."""
        return self.feed.lower(self.learner)


def build_training(config: Config, *, abstract: bool = False, image_count: int = 256) -> Training:
    """The learner and the feed that `config` would use for CUB on the current target.

    Args:
        config: its `train.epochs` and `train.steps` decide whether a table is worth building.
        abstract: whether resident arrays are `jax.ShapeDtypeStruct`s of CUB's size. Only
            `Training.lower` then works, and it needs no attached device.
        image_count: otherwise, how many random images the resident arrays hold.
    """
    if isinstance(config, ZeroShotConfig):
        return _build_zero_shot(config, create_learner(config), abstract, image_count)
    assert isinstance(config, FewShotConfig)
    return _build_few_shot(config, create_learner(config), abstract, image_count)


def _build_zero_shot(
    config: ZeroShotConfig, learner: "Learner", abstract: bool, image_count: int
) -> Training:
    from ieam_jax.training import feeds
    from ieam_jax.zsl import batches, residency

    sizes, example = batches.BatchSizes.from_config(config), create_batch(config)
    step_count = config.train.epochs * sizes.count_steps_per_epoch(np.arange(TRAINVAL_IMAGES))
    counts = TRAINVAL_IMAGES, TRAINVAL_IMAGES if sizes.unlabelled else 0
    table = residency.choose_table(
        config, learner.backbone, *counts, min(step_count, config.train.steps or step_count)
    )
    if table is None:
        return Training(learner, _repeat_batch(example), "none")
    if abstract:
        examples: dict[str, Any] = {table.name: table.shape}
    else:
        rotated_count = min(table.rotated_count, image_count)
        table = dataclasses.replace(table, image_count=image_count, rotated_count=rotated_count)
        pixels = example["images"]
        variables = learner.init_state().variables
        examples = table.build(lambda indices: pixels[indices % len(pixels)], variables)

    def get_selections(indices: np.ndarray) -> dict[str, np.ndarray]:
        rows = table.first_rows[indices]
        unlabelled = {"unlabelled": rows[: sizes.unlabelled]} if sizes.unlabelled else {}
        return example | {"images": rows} | unlabelled

    selections = _sample_indices(table.image_count, sizes.labelled).map(get_selections)
    return Training(learner, feeds.Resident(examples, selections), table.name)


def _build_few_shot(
    config: FewShotConfig, learner: "Learner", abstract: bool, image_count: int
) -> Training:
    import jax

    from ieam_jax.fewshot import batches, objective
    from ieam_jax.runtime import devices
    from ieam_jax.training import feeds

    side = min(CANVAS_SIDE, config.augment.longest_side)
    is_episodic = objective.get_training_episode(config)
    if not (is_episodic or batches.is_resident(learner.backbone, BASE_IMAGES * side**2 * 3)):
        return Training(learner, _repeat_batch(create_batch(config, side=side)), "none")
    row_count = BASE_IMAGES if abstract else image_count
    row_count += -row_count % devices.get_device_count()
    if abstract:
        examples = {
            name: jax.ShapeDtypeStruct(
                (row_count, *x.shape[1:]), x.dtype, sharding=devices.get_batch_sharding()
            )
            for name, x in create_batch(config, 1, side).items()
        }
    else:
        class_count = config.loss.ways if is_episodic else BASE_CLASSES
        labels = np.arange(row_count, dtype=np.int32) % class_count
        examples = devices.shard_batch(create_batch(config, row_count, side) | {"labels": labels})
    if is_episodic:
        return Training(learner, feeds.Constant(examples), "pixels")
    selections = _sample_indices(row_count, config.train.batch_size)
    return Training(learner, feeds.Resident(examples, selections), "pixels")


def _repeat_batch(example: dict[str, np.ndarray]) -> Any:
    import grain

    from ieam_jax.training import feeds

    return feeds.Streamed(grain.MapDataset.source([example]).repeat())


def _sample_indices(row_count: int, batch_size: int) -> Any:
    from ieam_jax.data import loader

    return loader.sample_shuffled(np.arange(row_count), 0).batch(batch_size)
