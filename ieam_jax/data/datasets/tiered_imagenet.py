"""tieredImageNet (Ren et al.), from a copy with a directory per split and class."""

from pathlib import PurePosixPath

from ieam_jax.data.class_splits import IMAGE_EXTENSIONS, split_by_class
from ieam_jax.data.collection import Collection
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.datasets import FEW_SHOT_DATASETS, DatasetRequest
from ieam_jax.data.split_names import parse_split_name
from ieam_jax.data.splits import FewShotSplits
from ieam_jax.errors import UserError, format_truncated_list


def _get_name(path: PurePosixPath) -> str | None:
    split = parse_split_name(path.parent.parent.name)
    is_image = split and path.suffix.lower() in IMAGE_EXTENSIONS
    return f"{split}/{path.parent.name}/{path.name}" if is_image else None


IMAGES = Collection("tiered_imagenet", "data.source", _get_name)


@FEW_SHOT_DATASETS.register("tiered_imagenet")
def build_few_shot(request: DatasetRequest) -> Dataset[FewShotSplits]:
    records, counts = IMAGES.prepare(request.source), (448_695, 124_261, 206_209)
    dataset = split_by_class(IMAGES.name, records, lambda name: name.split("/")[0], counts)
    names = [name.split("/")[1] for name in dataset.splits.class_names]
    if shared := sorted({name for name in names if names.count(name) > 1}):
        raise UserError(
            f"data.source has {format_truncated_list(shared)} in several splits. In "
            "tieredImageNet, each class is in one."
        )
    return dataset
