"""Identical files among a user's labelled images."""

import collections
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from ieam_jax.data import split_names
from ieam_jax.data.inventory import report_skipped
from ieam_jax.data.labelled_image import LabelledImage

_SPLIT_PRECEDENCE = (None, split_names.TRAIN, split_names.VAL, split_names.TEST)


def digest_files(paths: Mapping[str, Path]) -> dict[str, str]:
    """By name, a key that is equal for identical files. A file with a unique size is not read."""
    sizes = {
        name: path.stat().st_size if path.is_file() else len(path.read_bytes())
        for name, path in paths.items()
    }
    counts = collections.Counter(sizes.values())
    return {
        name: hashlib.sha256(paths[name].read_bytes()).hexdigest() if counts[size] > 1 else name
        for name, size in sizes.items()
    }


def remove_conflicts(
    source: Path, images: Sequence[LabelledImage], digests: Mapping[str, str]
) -> list[LabelledImage]:
    """Removes the images that have more than one class, and reports classes left without any."""
    groups = collections.defaultdict(list)
    for image in images:
        groups[digests[image.name]].append(image)
    conflicts = {key: x for key, x in groups.items() if len({y.class_name for y in x}) > 1}
    described = [" = ".join(f"{x.name} ({x.class_name})" for x in y) for y in conflicts.values()]
    report_skipped(source, "image(s) with more than one class", described)
    kept = [image for image in images if digests[image.name] not in conflicts]
    emptied = {image.class_name for image in images} - {image.class_name for image in kept}
    report_skipped(source, "class(es) with no image left", sorted(emptied))
    return kept


def remove_copies(
    source: Path, images: Sequence[LabelledImage], digests: Mapping[str, str]
) -> list[LabelledImage]:
    """Keeps one copy per class, since a training image in the test would inflate the accuracy."""
    originals: dict[tuple[str, str], LabelledImage] = {}
    copies = []
    for image in sorted(images, key=lambda image: _SPLIT_PRECEDENCE.index(image.split)):
        if (key := (digests[image.name], image.class_name)) in originals:
            copies.append(image.name)
        originals.setdefault(key, image)
    report_skipped(source, "exact copies of other images of their class", copies)
    return list(originals.values())
