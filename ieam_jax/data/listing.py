"""A user's labelled images, listed without decoding them."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ieam_jax.data import attributes, duplicates, layouts, manifests, sources, split_names
from ieam_jax.data.inputs import ArchiveMember
from ieam_jax.data.inventory import report_skipped
from ieam_jax.data.labelled_image import LabelledImage
from ieam_jax.data.names import normalize_name
from ieam_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Listing:
    """Images in sorted order, with labels that index the sorted class names.

    Attributes:
        root: the directory or archive that the images' names are relative to.
        groups: see `Splits`. They are known only once the images have been read.
    """

    root: Path
    images: list[LabelledImage]
    labels: np.ndarray
    class_names: list[str]
    groups: np.ndarray | None = None

    @property
    def names(self) -> list[str]:
        return [image.name for image in self.images]

    def get_user_splits(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the user's validation and test images. Either can be empty."""
        splits = np.array([image.split or "" for image in self.images])
        test_split = split_names.choose_test_split(set(splits.tolist()))
        is_val = (splits == split_names.VAL) & (test_split == split_names.TEST)
        return np.flatnonzero(is_val), np.flatnonzero(splits == test_split)


def create_listing(root: Path, images: Sequence[LabelledImage]) -> Listing:
    """Merges the spellings of a class name, preferring that of the training split."""
    spellings: dict[str, str] = {}
    ordered = sorted({(image.split != split_names.TRAIN, image.class_name) for image in images})
    merged = {name: spellings.setdefault(normalize_name(name), name) for _, name in ordered}
    images = sorted(
        (image._replace(class_name=merged[image.class_name]) for image in images),
        key=lambda image: image.name,
    )
    class_names, labels = np.unique([image.class_name for image in images], return_inverse=True)
    return Listing(root, images, labels, class_names.tolist())


def read_listing(
    source: Path,
    field: str = "data.source",
    class_depth: int | None = None,
    reader_version: int = 2,
) -> Listing:
    """Lists a directory, an archive or a manifest. No image is read, so errors come at once."""
    if class_depth is not None and class_depth < 1:
        raise UserError(f"data.class_depth must be at least 1, not {class_depth}.")
    if not manifests.is_manifest(source):
        root, images = source, layouts.read_layout(source, field, class_depth, reader_version)
    elif class_depth is None:
        root, images = source.parent, manifests.read_manifest(source)
    else:
        raise UserError(f"The manifest {source} names the classes. Remove data.class_depth.")
    if not images:
        raise UserError(f"{field} has no labelled images: {source}.")
    listing = create_listing(root, images)
    if (class_count := len(listing.class_names)) > attributes.MAX_CLASSES:
        raise UserError(
            f"{source} has {class_count:,} classes. The limit is {attributes.MAX_CLASSES:,}."
        )
    return listing


def list_files_by_class(
    source: Path, field: str, class_depth: int | None = None, *, is_test: bool = False
) -> dict[str, list[Path]]:
    """The example images of each class, or with `is_test`, the images to score a model on.

    Examples exclude the user's test split, unless a class has nothing else. With `is_test`, only
    that split is listed, if there is one.
    """
    sources.get_local_path(str(source), field)
    listing = read_listing(source, field, class_depth)
    paths = load_paths(listing)
    images = duplicates.remove_conflicts(source, listing.images, duplicates.digest_files(paths))
    held_out = split_names.choose_test_split({image.split for image in images})
    if held_out and is_test:
        images = [image for image in images if image.split == held_out]
    elif held_out:
        trained = {image.class_name for image in images if image.split != held_out}
        excluded = {x for x in images if x.split == held_out and x.class_name in trained}
        report_skipped(
            source, f"image(s) of the {held_out} split", sorted(x.name for x in excluded)
        )
        images = [image for image in images if image not in excluded]
    files_by_class: dict[str, list[Path]] = {name: [] for name in listing.class_names}
    for image in dict.fromkeys(images):
        files_by_class[image.class_name].append(paths[image.name])
    return {name: files for name, files in files_by_class.items() if files}


def load_paths(listing: Listing) -> dict[str, Path]:
    if listing.root.is_dir():
        return {name: listing.root / name for name in listing.names}
    paths: dict[str, Path] = {}
    for name, content in sources.read_named_files(listing.root, listing.names):
        paths[name] = member = ArchiveMember(listing.root, name)
        member.content = content
    return paths
