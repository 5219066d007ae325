"""The files of a source, which is a directory, a zip archive or a tar archive."""

import contextlib
import functools
import gzip
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from ieam_jax.errors import UserError, get_first_line
from ieam_jax.utils import files

# Maps a file's path to its name in the data set, or to None to skip it.
Namer = Callable[[PurePosixPath], str | None]

SYSTEM_DIRECTORIES = (
    "__MACOSX",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
)
_ARCHIVE_EXTENSIONS = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst")
_ARCHIVE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zlib.error,
    EOFError,
)


class Member(NamedTuple):
    """`open` is None for a directory, and for a link in a tar archive."""

    path: PurePosixPath
    is_directory: bool
    open: Callable | None


def get_data_directory() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser().absolute()


def create_write_error(path: Path, cause: Exception) -> UserError:
    """For a failed write below the data directory."""
    reason = getattr(cause, "strerror", None) or get_first_line(cause).partition(";")[0]
    return UserError(
        f"Could not write {path} ({reason}). Free disk space there, or set TFDS_DATA_DIR to a "
        "writable directory with enough space."
    )


def get_local_path(path: str, field: str) -> Path | None:
    """The file or directory that a config field names, if it names one."""
    if path and not Path(path).exists():
        raise UserError(f"{field} is {path}, which does not exist.")
    return Path(path) if path else None


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_DIRECTORIES


def has_hidden_tail(path: PurePosixPath) -> bool:
    """macOS adds "._photo.jpg" to archives, and Jupyter adds hidden directories."""
    return any(part.startswith(".") for part in path.parts[-2:])


def get_member_name(member: Member, namer: Namer) -> str | None:
    return None if member.is_directory or has_hidden_tail(member.path) else namer(member.path)


def read_files[T](
    source: Path, namer: Namer, parse_fn: Callable[[str, IO[bytes]], T]
) -> Iterator[tuple[str, T]]:
    """Parses each file that `namer` names, in the source's order. Nothing is unpacked."""
    names = set()
    with _convert_archive_errors(source):
        for member in iterate_members(source):
            if member.open and (name := get_member_name(member, namer)):
                if name in names:
                    raise UserError(f"{source} contains {name} twice. Give one copy of the data.")
                names.add(name)
                with member.open() as file:
                    yield name, parse_fn(name, file)


def read_named_files(source: Path, names: Iterable[str]) -> Iterator[tuple[str, bytes]]:
    """The content of files, given by their paths relative to a directory or in an archive."""
    if source.is_dir():
        return ((name, (source / name).read_bytes()) for name in names)
    by_path = {PurePosixPath(name): name for name in names}
    return read_files(source, by_path.get, lambda _, file: file.read())


def compute_stamp(paths: Iterable[Path]) -> str:
    """A cheap cache key that changes when one of the files is modified, added or removed."""
    stats = [(str(path), path.stat()) for path in paths]
    return files.digest_json([(path, stat.st_size, stat.st_mtime_ns) for path, stat in stats])


def iterate_members(source: Path) -> Iterator[Member]:
    if source.is_dir():
        yield from _walk_directory(source)
        return
    with _convert_archive_errors(source):
        if tarfile.is_tarfile(source) or not zipfile.is_zipfile(source):
            with tarfile.open(source) as tar:
                for info in tar:
                    open_file = functools.partial(tar.extractfile, info) if info.isfile() else None
                    yield Member(PurePosixPath(info.name), info.isdir(), open_file)
        else:
            with zipfile.ZipFile(source, metadata_encoding="utf-8") as archive:
                for name in archive.namelist():
                    is_directory = name.endswith("/")
                    open_fn = functools.partial(_open_zip_member, archive, name)
                    yield Member(
                        PurePosixPath(name), is_directory, None if is_directory else open_fn
                    )


def _walk_directory(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Member]:
    """Sorted and depth first. Follows links unless they form a cycle, and enters nothing hidden."""
    if (resolved := directory.resolve()) in ancestors:
        return
    for name in sorted(path.name for path in directory.iterdir()):  # Paths would take more memory.
        if not (path := directory / name).is_dir():
            yield Member(PurePosixPath(path), False, functools.partial(path.open, "rb"))
            continue
        yield Member(PurePosixPath(path), True, None)
        if not is_hidden(name):
            yield from _walk_directory(path, ancestors | {resolved})


def _open_zip_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    try:
        return archive.open(name)
    except RuntimeError:
        raise UserError(
            f"{name} in {archive.filename} is encrypted, or its compression method is not "
            "supported. Unpack the archive first."
        ) from None


@contextlib.contextmanager
def _convert_archive_errors(source: Path) -> Iterator[None]:
    try:
        yield
    except _ARCHIVE_ERRORS as error:
        if source.suffix.lower() not in _ARCHIVE_EXTENSIONS:
            raise UserError(
                f"{source} is not a directory, or a zip or tar archive. Give the directory that "
                "contains the files, after unpacking any other type of archive."
            ) from None
        raise UserError(
            f"{source} is not a complete zip or tar archive ({get_first_line(error)}). "
            "Copy or download it again."
        ) from None
    except UnicodeDecodeError:
        raise UserError(f"{source} has file names that are not UTF-8. Unpack it first.") from None
