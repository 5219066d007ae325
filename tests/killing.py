"""Kills a command just before random changes to files, and runs it again to its end.

usage: python -m tests.killing DIRECTORY TRIALS ARGUMENTS...

Each trial has its own run directory, data and caches, so `prepare`, `port` and feature caching are
killed too. Trial 0 is not killed. Forking spares each start the imports.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import tensorflow_datasets  # noqa: F401

from ieam_jax import api
from ieam_jax.main import main

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "shutil.rmtree")


def run_command(directory, arguments, kill_at=None):
    """Returns the exit status. The changes so far are listed in the directory's log."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.environ.update(TFDS_DATA_DIR=f"{directory}/data", IEAM_JAX_CACHE=f"{directory}/cache")
    log, changes = (directory / "log").open("a", buffering=1), []

    def watch(event, details):
        writes = event in CHANGES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if writes and str(details[0]).startswith(str(directory)):
            changes.append(event)
            print(event, details[0], file=log)
            if len(changes) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    api.page.write_report = lambda *_: None  # Drawing is slow, and changes one file.
    with contextlib.redirect_stdout(sys.stderr):
        os._exit(main([*arguments, "--workdir", str(directory / "run")]))


if __name__ == "__main__":
    root, trials, arguments = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
    jax.config.update("jax_compilation_cache_dir", str(root / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    for trial in range(trials + 1):
        (root / str(trial)).mkdir(parents=True)
    assert run_command(root / "0", arguments) == 0
    changes = len((root / "0" / "log").read_text().splitlines())
    # One moment from each of equally long stretches of the run.
    intervals = np.array_split(np.arange(1, changes), trials)
    for trial, interval in enumerate(intervals, 1):
        event_index = np.random.default_rng(trial).choice(interval)
        assert run_command(root / str(trial), arguments, event_index) in (-signal.SIGKILL, 0)
        print((root / str(trial) / "log").read_text().splitlines()[-1], flush=True)
        assert run_command(root / str(trial), arguments) == 0
