"""Classes and splits from the directories that images are in."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from ieam_jax.data import manifests, split_names
from ieam_jax.data.inventory import Inventory, report_skipped
from ieam_jax.data.labelled_image import LabelledImage
from ieam_jax.data.names import check_unique_names, normalize_name
from ieam_jax.errors import UserError, format_truncated_list
from ieam_jax.utils.console import logger

# The directories above an image, from the source down.
Directories = tuple[str, ...]

# A directory with such a name that holds a whole split is not a class.
_CONTAINER_NAMES = {"data", "images", "img", "imgs", "unknown"}
_MAX_SUGGESTED_DEPTH = 4


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Where the split and the class are among an image's directories.

    Attributes:
        wrappers: the directories that contain everything.
        splits: the split of each split directory.
        split_level: 0 if split directories contain classes, else the level of those in a class.
        container_counts: for a split directory, the levels between it and its classes.
    """

    wrappers: Directories
    splits: dict[str, str] = dataclasses.field(default_factory=dict)
    split_level: int = 0
    container_counts: dict[str, int] = dataclasses.field(default_factory=dict)

    def locate(self, directories: Directories) -> tuple[str | None, Directories] | None:
        """The split directory and the class directories, or None outside the layout."""
        if directories[: len(self.wrappers)] != self.wrappers:
            return None
        below, level = directories[len(self.wrappers) :], self.split_level
        if not self.splits:
            return None, below
        if len(below) <= level or below[level] not in self.splits:
            return None
        start = level + 1 + self.container_counts.get(below[level], 0)
        return below[level], below[:level] + below[start:]


def read_layout(
    source: Path, field: str, class_depth: int | None, reader_version: int
) -> list[LabelledImage]:
    """Labels the images of a directory or archive, and reports all that it skips."""
    inventory = Inventory(source, reader_version)
    entries = [(name, PurePosixPath(name).parent.parts) for name in inventory.iterate_images()]
    if reader_version > 1:
        entries = _apply_class_tables(inventory, entries)
    inventory.report_skipped_files()
    if not entries:
        raise UserError(f"{field} contains no images: {source}. Give one directory per class.")
    depth = class_depth or 1
    layout = _infer_layout({x for _, x in entries}, depth, source.is_file(), reader_version)

    by_split = collections.defaultdict[str | None, list[tuple[str, Directories]]](list)
    outside = []
    for name, directories in entries:
        if location := layout.locate(directories):
            by_split[location[0]].append((name, location[1]))
        else:
            outside.append(name)
    report_skipped(source, "image(s) outside the split directories", outside)

    images = []
    for split_directory, members in by_split.items():
        split = layout.splits.get(split_directory or "")
        is_flat = not any(directories for _, directories in members)
        may_be_flat = split in (split_names.VAL, split_names.TEST) and len(by_split) > 1
        if split == split_names.UNLABELLED or (is_flat and may_be_flat):
            report_skipped(source, "unlabelled image(s)", [name for name, _ in members])
            continue
        if too_shallow := [name for name, directories in members if len(directories) < depth]:
            raise _create_no_class_error(inventory, field, too_shallow, depth)
        labelled = [LabelledImage(name, "/".join(x[:depth]), split) for name, x in members]
        class_names = sorted({image.class_name for image in labelled})
        check_unique_names(f"{source} has more than one directory for", class_names)
        images += labelled

    class_names = sorted({image.class_name for image in images})
    has_table = any(map(manifests.has_table_extension, inventory.other_files))
    if has_table and len(class_names) == 1 and _is_container(class_names[0]):
        raise _create_no_class_error(inventory, field, [image.name for image in images], depth)
    if class_depth is None:
        _report_other_depths(source, {x for members in by_split.values() for _, x in members})
    _report_empty_classes(inventory, layout, depth, class_names)
    return images


def _apply_class_tables(
    inventory: Inventory, entries: list[tuple[str, Directories]]
) -> list[tuple[str, Directories]]:
    """Treats an image that a Roboflow table labels as if it were in its class's directory."""
    classes = manifests.read_class_tables(inventory)
    tabled = {PurePosixPath(name).parent.parts for name in classes}
    unlisted = [name for name, x in entries if x in tabled and name not in classes]
    report_skipped(inventory.source, f"image(s) without a class in {manifests.ROBOFLOW}", unlisted)
    if missing := sorted(classes.keys() - {name for name, _ in entries}):
        raise UserError(
            f"{inventory.source} lacks {len(missing):,} image(s) that {manifests.ROBOFLOW} lists: "
            f"{format_truncated_list(missing, 3)}. Add the files, or remove their rows."
        )
    return [(name, x) for name, x in entries if x not in tabled] + [
        (name, (*PurePosixPath(name).parent.parts, class_name))
        for name, class_names in classes.items()
        for class_name in class_names
    ]


def _infer_layout(
    paths: set[Directories], depth: int, is_archive: bool, reader_version: int
) -> _Layout:
    shared = _get_shared_directories(paths, depth)
    default = _Layout(shared if is_archive else ())  # An archive usually has a root directory.
    if reader_version == 1:
        return default
    wrappers = _get_shared_directories(paths, 0)
    below = {path[len(wrappers) :] for path in paths}
    names = {path[0] for path in below if path}
    splits = split_names.find_split_directories(names)
    is_nested = any(len(path) > 1 and path[0] in splits for path in below)
    if is_nested or 2 * len(splits) > len(names):  # Else "train" and "test" are two of the classes.
        counts = {
            name: _count_containers([path[1:] for path in below if path[:1] == (name,)])
            for name in splits
        }
        return _Layout(wrappers, splits, 0, counts)
    if all(len(path) > depth for path in below):  # As in cat/train and cat/test.
        names = {path[depth] for path in below}
        if (splits := split_names.find_split_directories(names)).keys() == names:
            return _Layout(wrappers, splits, depth)
    # One split directory that contains everything is a wrapper.
    return _Layout(shared) if any(map(split_names.parse_split_name, shared)) else default


def _get_shared_directories(paths: Iterable[Directories], spare_depth: int) -> Directories:
    """The directories above every path, leaving `spare_depth` levels to the deepest one."""
    paths = list(paths)
    levels = zip(min(paths), max(paths), strict=False)  # Every other path sorts between these.
    shared = tuple(name for name, _ in itertools.takewhile(lambda x: x[0] == x[1], levels))
    return shared[: max(max(map(len, paths)) - spare_depth, 0)]


def _count_containers(paths: Sequence[Directories]) -> int:
    """Counts the redundant levels in a split, as in seg_train/seg_train or test/images."""
    shared = _get_shared_directories(paths, 0)
    for count, name in enumerate(shared):
        if not _is_container(name):
            return count
    return len(shared)


def _is_container(name: str) -> bool:
    return name.lower() in _CONTAINER_NAMES or bool(split_names.parse_split_name(name))


def _create_no_class_error(
    inventory: Inventory, field: str, names: Sequence[str], depth: int
) -> UserError:
    advice = f"{field} takes a directory that contains one directory per class."
    if depth > 1:
        advice = f"data.class_depth={depth} needs {depth} levels of directories above each image."
    return UserError(
        f"{len(names):,} image(s) in {inventory.source} are in no class directory: "
        f"{format_truncated_list(names, 3)}. {advice}"
        + manifests.suggest_manifest(inventory.source, field)
    )


def _report_other_depths(source: Path, paths: set[Directories]) -> None:
    max_depth = min(max(map(len, paths), default=0), _MAX_SUGGESTED_DEPTH)
    if max_depth < 2:
        return
    lines = [f"{source} has nested directories. The first level names the classes by default."]
    for depth in range(1, max_depth + 1):
        names = sorted({"/".join(path[:depth]) for path in paths if len(path) >= depth})
        line = f"data.class_depth={depth} gives {len(names):,}: {format_truncated_list(names, 4)}"
        if any(0 < len(path) < depth for path in paths):
            line += " (once all images are that deep)"
        lines.append(line)
    logger.warning("\n  ".join(lines))


def _report_empty_classes(
    inventory: Inventory, layout: _Layout, depth: int, class_names: Sequence[str]
) -> None:
    paths = [PurePosixPath(name).parts for name in inventory.directories]
    paths += [PurePosixPath(name).parent.parts for name in inventory.other_files]
    locations = filter(None, map(layout.locate, set(paths)))
    names = {"/".join(x[:depth]) for _, x in locations if len(x) >= depth}
    known = set(map(normalize_name, class_names))
    empty = sorted(name for name in names if normalize_name(name) not in known)
    report_skipped(inventory.source, "class(es) without images", empty)
