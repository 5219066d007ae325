"""Any labelled image data set that TFDS has prepared. It is read without TensorFlow."""

import struct
from collections.abc import Iterator
from pathlib import Path

from ieam_jax.data import records, sources
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.datasets import FEW_SHOT_DATASETS, DatasetRequest
from ieam_jax.data.splits import FewShotSplits
from ieam_jax.errors import UserError, format_truncated_list

_INFO = "dataset_info.json"
_SHARD_PATTERNS = ("*.array_record-*", "*.tfrecord-*")


@FEW_SHOT_DATASETS.register("tfds")
def build_few_shot(request: DatasetRequest) -> Dataset[FewShotSplits]:
    """The images of all of its splits are pooled, and the classes are split as CUB's are."""
    directory = _find_directory(request.source_name)
    shards = sorted(path for pattern in _SHARD_PATTERNS for path in directory.glob(pattern))
    key = sources.compute_stamp([directory / _INFO, *shards])
    prepared = records.prepare("ieam_tfds", key, lambda: _read_images(directory, shards))
    return Dataset("tfds", prepared, FewShotSplits.from_names(prepared.digests))


def _find_directory(name: str) -> Path:
    """From NAME, NAME/CONFIG or a path, each with an optional :VERSION. It contacts no server."""
    stem, _, version = name.partition(":")
    parent = sources.get_data_directory() / Path(stem).expanduser()
    pattern = f"**/{version}/{_INFO}" if version else f"**/{_INFO}"
    found = sorted(path.parent for path in parent.glob(pattern)) if name else []
    if len(found) > 1:
        choices = format_truncated_list([str(path.relative_to(parent)) for path in found])
        raise UserError(f"{parent} holds {choices}. Give one as data.source=NAME/CONFIG:VERSION.")
    if not found:
        raise UserError(
            f"data.source must name a data set that TFDS has prepared, and {parent} holds none. "
            "Run `tfds build NAME`, or set TFDS_DATA_DIR."
        )
    return found[0]


def _read_images(directory: Path, shards: list[Path]) -> Iterator[tuple[str, bytes]]:
    tfds = records.import_tfds()
    features = tfds.builder_from_directory(directory).info.features
    keys = [
        next(
            (
                x
                for x in (default, *features.keys())
                if x in features and isinstance(features[x], kind)
            ),
            None,
        )
        for default, kind in (("image", tfds.features.Image), ("label", tfds.features.ClassLabel))
    ]
    if None in keys:
        raise UserError(f"{directory} needs an Image feature and a ClassLabel feature.")
    from tensorflow_datasets.proto import tf_example_pb2

    names = features[keys[1]].names
    for shard in shards:
        for index, serialized in enumerate(_read_shard(shard)):
            image, label = map(
                tf_example_pb2.Example.FromString(serialized).features.feature.get, keys
            )
            if (value := label.int64_list.value[0]) >= 0:  # Test splits may hide their labels.
                class_name = f"{value:05}.{names[value].replace('/', '_')}"
                yield f"{class_name}/{shard.name}-{index}", image.bytes_list.value[0]


def _read_shard(path: Path) -> Iterator[bytes]:
    if ".array_record-" in path.name:
        from array_record.python.array_record_module import ArrayRecordReader

        reader = ArrayRecordReader(str(path))
        yield from (reader.read() for _ in range(reader.num_records()))
        return
    with path.open("rb") as file:
        # A TFRecord is a length, a checksum, the content and a checksum.
        while header := file.read(12):
            length = struct.unpack("<Q4x", header.ljust(12, b"\xff"))[0]
            if length + 4 > path.stat().st_size - file.tell():
                raise UserError(f"{path} is truncated. Prepare the data set again.")
            yield file.read(length + 4)[:length]
