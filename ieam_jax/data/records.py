"""Prepared images: a TFDS data set of array records, written and read without TensorFlow.

Records hold the original encoded bytes and no label, so one copy serves every split and size.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ieam_jax.data import images, sources
from ieam_jax.errors import UserError, format_truncated_list, get_first_line
from ieam_jax.storage import formats
from ieam_jax.utils import console, files, threads

_VERSION = "1.0.0"
_SPLIT = "images"
_INDEX = "index.json"
_SHARD_SIZE = 10_000

Generate = Callable[[], Iterable[tuple[str, bytes]]]


class Records:
    """Random access to prepared images. Damage raises a `UserError`.

    Attributes:
        digests: each image's SHA-256 by its name, in the order of the records.
        texts: the .txt files that came with the images.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        with self._convert_read_errors():
            files.read_json(directory / _INDEX)["format"]  # Invalid JSON is damage too.
        index = formats.RECORD_INDEX.read(directory / _INDEX)
        with self._convert_read_errors():
            self.digests: dict[str, str] = index["images"]
            self.texts: dict[str, str] = index["texts"]
            checksum = _compute_index_checksum(self.digests, self.texts)
            if index.get("checksum", checksum) != checksum:
                raise ValueError(f"{_INDEX} does not match its checksum")
            builder = import_tfds().builder_from_directory(self.directory)
            self._source = builder.as_data_source(split=_SPLIT)
            if len(self._source) != len(self.digests):
                raise ValueError(f"{len(self._source):,} records for {len(self.digests):,} images")
        self._names = list(self.digests)
        self._is_verified = np.zeros(len(self._names), bool)
        for first_index in range(0, len(self._names), _SHARD_SIZE):
            self[first_index]  # A missing or truncated shard fails before the long work.

    def __getitem__(self, index: int) -> bytes:
        name = self._names[index]
        with self._convert_read_errors():
            encoded = self._source[int(index)]["image"]
            # ArrayRecord checks its own hashes on every read, so once per record is enough to
            # detect a valid shard that does not belong to this index.
            if not self._is_verified[index]:
                if hashlib.sha256(encoded).hexdigest() != self.digests[name]:
                    raise ValueError(f"{name} does not match its SHA-256")
                self._is_verified[index] = True
        return encoded

    def get_indices(self, names: Sequence[str], field: str = "data.source") -> np.ndarray:
        indices = {name: index for index, name in enumerate(self.digests)}
        if missing := [name for name in names if name not in indices]:
            raise UserError(
                f"{field} lacks {len(missing):,} of the {len(names):,} images that the "
                f"splits list: {format_truncated_list(missing, 3)}. Give the complete data set."
            )
        return np.array([indices[name] for name in names])

    @contextlib.contextmanager
    def _convert_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (ImportError, MemoryError, PermissionError):
            raise
        except Exception as error:  # TFDS, protobuf and ArrayRecord each have their own types.
            raise UserError(
                f"The prepared data in {self.directory} is damaged ({get_first_line(error)}). "
                "Delete that directory, and the next run prepares it again."
            ) from None


class RecordSource(Protocol):
    """What a data set needs of its `Records`."""

    digests: dict[str, str]

    def get_indices(self, names: Sequence[str]) -> np.ndarray: ...

    def __getitem__(self, index: int) -> bytes: ...


class NamedRecords:
    """Some of the records, addressed by their index in `names`."""

    def __init__(self, records: RecordSource, names: Sequence[str]) -> None:
        self.records, self._names, self._indices = records, names, records.get_indices(names)

    def get_digest(self, index: int) -> str:
        return self.records.digests[self._names[index]]

    def read_image(self, index: int) -> bytes:
        return self.records[self._indices[index]]


def prepare(name: str, key: str, generate: Generate, field: str = "data.source") -> Records:
    """Opens the records for `key`, first writing `generate()`'s named files if necessary."""
    directory = sources.get_data_directory() / name / key / _VERSION
    write_fn = functools.partial(_write_records, name, generate, field)
    try:
        files.build_cached_directory(directory, write_fn)
    except _SourceError as error:
        raise UserError(f"Could not read {field}: {error}.") from None
    except (OSError, RuntimeError) as error:  # ArrayRecord's writer raises RuntimeError.
        raise sources.create_write_error(directory, error) from None
    return Records(directory)


class _SourceError(Exception):
    """An I/O error from reading the source, as opposed to writing the records."""


def _read_source(generate: Generate) -> Iterator[tuple[str, bytes]]:
    try:
        yield from generate()
    except OSError as error:
        raise _SourceError(error) from None


def _write_records(name: str, generate: Generate, field: str, directory: Path) -> None:
    # TFDS's ordinary builders import TensorFlow for large data sets. Its SequentialWriter does not.
    writer = import_tfds().core.SequentialWriter(
        _create_dataset_info(name, directory), _SHARD_SIZE, file_format="array_record"
    )
    writer.initialize_splits([_SPLIT])
    digests, texts, unreadable = {}, {}, []

    def generate_examples() -> Iterator[dict[str, Any]]:
        inspected = threads.ordered_map(_inspect_file, _read_source(generate))
        for path, encoded, digest in console.create_progress_bar(
            f"prepare {name}", iterable=inspected, unit=" files"
        ):
            if path.endswith(".txt"):
                texts[path] = encoded.decode("utf-8-sig", errors="replace")
                continue
            if digest is None:
                unreadable.append(path)
            digests[path] = digest
            yield {"image": encoded, "path": path.encode(errors="backslashreplace")}

    writer.add_examples({_SPLIT: generate_examples()})  # Each call rewrites dataset_info.json.
    writer.close_all()
    if not digests:
        raise UserError(
            f"{field} contains none of the data set's images. Give its archive, or the directory "
            "that the archive unpacks to."
        )
    if unreadable:
        raise UserError(
            f"{len(unreadable):,} file(s) in {field} are not readable images: "
            f"{format_truncated_list(unreadable, 50)}. Replace or remove them. Images above "
            f"{images.MAX_PIXELS:,} pixels are refused too."
        )
    index = {"images": digests, "texts": texts, "checksum": _compute_index_checksum(digests, texts)}
    formats.RECORD_INDEX.write(directory / _INDEX, index)


def _compute_index_checksum(digests: Mapping[str, str | None], texts: Mapping[str, str]) -> str:
    return files.digest_json([list(digests.items()), texts])


def _inspect_file(file: tuple[str, bytes]) -> tuple[str, bytes, str | None]:
    """Adds the SHA-256 of a readable image."""
    path, encoded = file
    is_readable = images.is_readable(encoded)
    return path, encoded, hashlib.sha256(encoded).hexdigest() if is_readable else None


def import_tfds() -> Any:
    import tensorflow_datasets  # It is slow to import, and `predict` does not need it.

    return tensorflow_datasets


def _create_dataset_info(name: str, directory: Path) -> Any:
    tfds = import_tfds()
    identity = tfds.core.DatasetIdentity(
        name=name,
        version=tfds.core.Version(_VERSION),
        data_dir=str(directory),
        module_name=__name__,
    )
    features = {
        "image": tfds.features.Tensor(shape=(), dtype=np.str_),
        "path": tfds.features.Text(),
    }
    return tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
