"""Writing files so that a partial one is never taken for a complete one."""

import contextlib
import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock

from ieam_jax.errors import UserError


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` only if the block succeeds."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # Some writers replace the file with one that ignores the umask.
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # A full disk names no file.
        raise
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(directory: Path) -> None:
    """Removes what `atomic_file` left in a killed process. No other may be writing there."""
    for path in directory.glob("*.partial"):
        if re.fullmatch(r"\w+\.(jsonl?|html|safetensors)(\.\d+\.partial)+", path.name):
            path.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as partial:
        # A file name that is not Unicode becomes an escape, which JSON reads back.
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def escape_csv_formula(cell: str) -> str:
    """A CSV cell that no spreadsheet takes for a formula."""
    return re.sub(r"^(?=\s*[-=+@])", "'", cell)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_prefix(path: Path, byte_count: int = 2**16) -> bytes:
    with path.open("rb") as file:
        return file.read(byte_count)


def digest_json(value: Any) -> str:
    """A short, stable hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def digest_file(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


@contextlib.contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yields a directory to fill, which replaces `path` only if the block succeeds."""
    partial = path.with_name(f"{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        shutil.rmtree(path, ignore_errors=True)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def build_cached_directory(
    path: Path, fill: Callable[[Path], None], is_intact: Callable[[Path], bool] = lambda _: True
) -> Path:
    """Builds `path` with `fill` unless it is there and intact. Concurrent callers wait."""
    inode = path.is_dir() and path.stat().st_ino
    if not (inode and is_intact(path)):
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(path.with_name(f"{path.name}.lock")):
            if not path.is_dir() or path.stat().st_ino == inode:  # No other caller has built it.
                with atomic_directory(path) as partial:
                    fill(partial)
    return path
