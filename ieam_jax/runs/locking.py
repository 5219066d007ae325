"""Exclusive use of a run directory, by one process on each host."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from ieam_jax import hosts
from ieam_jax.config.schema import Config
from ieam_jax.errors import UserError
from ieam_jax.runs.compatibility import check_same_run, has_only_new_data
from ieam_jax.runs.directory import Fingerprints, RunDirectory
from ieam_jax.utils import files
from ieam_jax.utils.console import logger

# For this long, a network file system may cache that a file was missing.
_VISIBILITY_TIMEOUT_SECONDS = 65


@contextlib.contextmanager
def claim_directory(
    directory: RunDirectory,
    config: Config,
    fingerprints: Fingerprints,
    *,
    follows_data: bool = False,
) -> Iterator[None]:
    """Locks the directory, unless it belongs to another run.

    With `follows_data`, the same config starts again when the files at its paths change.
    """
    with contextlib.ExitStack() as stack:

        def acquire() -> None:
            stack.enter_context(_lock(directory.path))
            if follows_data and has_only_new_data(directory, config, fingerprints):
                logger.info("The data has changed, so the model is fitted again.")
                directory.remove_results()
                directory.write_config(config, fingerprints)
            check_same_run(directory, config, fingerprints)
            if not directory.config.exists():
                directory.write_config(config, fingerprints)
            for path in directory.path, directory.checkpoints, directory.model, directory.measured:
                files.remove_partial_files(path)

        hosts.run_on_primary(acquire)
        deadline = time.monotonic() + _VISIBILITY_TIMEOUT_SECONDS
        while not directory.config.exists() and time.monotonic() < deadline:
            time.sleep(1)
        if not directory.config.exists():
            raise UserError(f"The hosts do not share {directory.path}. Use a path that all see.")
        check_same_run(directory, config, fingerprints)
        yield


def _lock(path: Path) -> contextlib.AbstractContextManager:
    path.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(
            f"Another process is training in {path}. Stop it, or use another --workdir."
        ) from None
