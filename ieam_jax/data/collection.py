"""Prepares the images of a benchmark or of a user, under a key that follows the source's files."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from ieam_jax.data import records, sources
from ieam_jax.data.downloads import Download
from ieam_jax.errors import UserError
from ieam_jax.utils import files


@dataclasses.dataclass(frozen=True)
class Collection:
    """A published collection of images.

    Attributes:
        field: the config field for a local copy.
        parse_fn: reads a file that `namer` names.
        expand_fn: gives the records for such a file's name and content.
    """

    name: str
    field: str
    namer: sources.Namer
    downloads: tuple[Download, ...] = ()
    parse_fn: Callable[[str, IO[bytes]], bytes] = lambda _, file: file.read()
    expand_fn: Callable[[str, bytes], Iterable[tuple[str, bytes]]] = lambda *named: [named]

    def prepare(self, source: Path | None) -> records.Records:
        """The records of a local directory or archive, or without one, of the downloads."""
        if not (source or self.downloads):
            raise UserError(
                f"{self.name} has no public download. Give your copy as --config.{self.field}=PATH."
            )

        def generate() -> Iterator[tuple[str, bytes]]:
            for path in [source] if source else [download.fetch() for download in self.downloads]:
                for name, content in sources.read_files(path, self.namer, self.parse_fn):
                    yield from self.expand_fn(name, content)

        if source is None:
            return records.prepare(f"ieam_{self.name}", "official", generate, self.field)
        paths = [source]
        if source.is_dir():
            members = sources.iterate_members(source)
            paths = [Path(x.path) for x in members if sources.get_member_name(x, self.namer)]
        return _prepare_local(self.name, self.field, source, sources.compute_stamp(paths), generate)


def prepare_listed_images(
    name: str, field: str, source: Path, root: Path, image_names: Iterable[str]
) -> records.Records:
    """The records of a user's `source`, whose images are in the directory or archive `root`."""
    names = sorted(set(image_names), key=lambda image_name: image_name.split("/"))
    if root.is_dir():
        stamp = sources.compute_stamp(root / image_name for image_name in names)
    else:
        stamp = files.digest_json([sources.compute_stamp([root]), names])
    return _prepare_local(name, field, source, stamp, lambda: sources.read_named_files(root, names))


def _prepare_local(
    name: str, field: str, source: Path, stamp: str, generate: records.Generate
) -> records.Records:
    source_key = files.digest_json(str(source.absolute()))
    prepared = records.prepare(f"ieam_{name}", f"{source_key}-{stamp}", generate, field)
    _remove_outdated_copies(prepared.directory.parent, source_key)
    return prepared


def _remove_outdated_copies(current: Path, source_key: str) -> None:
    """Keeps the latest earlier copy of a modified source, which another run may be reading."""
    others = [path for path in current.parent.glob(f"{source_key}-*") if path != current]
    for path in sorted(others, key=lambda path: path.stat().st_mtime_ns)[:-1]:
        with contextlib.suppress(OSError):  # Another run may be removing it too.
            shutil.rmtree(path.rename(path.with_suffix(".outdated")))  # The rename is atomic.
