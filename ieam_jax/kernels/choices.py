"""Which implementation each call uses: from the run's record, the user's cache, or autotuning."""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import filelock
import jax

from ieam_jax import hosts
from ieam_jax.kernels import autotuning
from ieam_jax.runtime.targets import Target
from ieam_jax.storage import formats
from ieam_jax.utils import files
from ieam_jax.utils.caches import get_cache_directory

if TYPE_CHECKING:
    from ieam_jax.kernels.operation import Call


class ChoiceFile:
    """A JSON file with an implementation's name for each kind of device and each call."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> dict[str, dict[str, str]]:
        return formats.KERNEL_CHOICES.read(self.path)["devices"] if self.path.exists() else {}

    def get(self, kind: str, key: str) -> str | None:
        return self.read().get(kind, {}).get(key)

    def put(self, kind: str, key: str, name: str) -> None:
        devices = self.read()
        if devices.setdefault(kind, {}).get(key) != name:
            devices[kind][key] = name
            formats.KERNEL_CHOICES.write(self.path, {"devices": devices})


_record: ChoiceFile | None = None


@contextlib.contextmanager
def record_in(path: Path) -> Iterator[None]:
    """Repeats the choices in the file at `path`, and adds new ones to it."""
    global _record
    previous, _record = _record, ChoiceFile(path)
    try:
        yield
    finally:
        _record = previous


def choose(call: "Call", candidates: list[str], target: Target) -> str:
    """The name of one of `candidates`, for a `target` that is attached."""
    key = _get_key(call, target)

    def resolve() -> str:
        name = _record.get(target.kind, key) if _record else None
        if name not in candidates:
            # On a CPU the preferences were measured, and compiling the others costs more than
            # short jobs take.
            is_tuned = target.platform != "cpu" and len(candidates) > 1
            name = _tune_once(call, candidates, target, key) if is_tuned else candidates[0]
        if target.is_training:  # Every host traces a train step, and all must run the same one.
            name = candidates[
                int(hosts.broadcast_from_primary({"index": candidates.index(name)})["index"])
            ]
        return name

    # JAX's tracing state is thread-local, so a new thread can run code during the caller's trace.
    with ThreadPoolExecutor(1) as pool:
        name = pool.submit(resolve).result()
    record(call, target, name)
    return name


def record(call: "Call", target: Target, name: str) -> None:
    if _record and hosts.is_primary():
        _record.put(target.kind, _get_key(call, target), name)


def _get_key(call: "Call", target: Target) -> str:
    return f"{'gradient of ' * target.is_training}{call}"


def _tune_once(call: "Call", candidates: list[str], target: Target, key: str) -> str:
    cache = ChoiceFile(get_cache_directory("kernels") / f"{_get_version_digest()}.json")
    if (name := cache.get(target.kind, key)) in candidates:
        return str(name)
    name = autotuning.find_fastest(call, candidates, target)
    cache.path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache.path.with_suffix(".lock")):
        cache.put(target.kind, key, name)
    return name


@functools.cache
def _get_version_digest() -> str:
    """Changes with the kernels' source, JAX and the driver, any of which can change the choice."""
    sources = [files.digest_file(path) for path in sorted(Path(__file__).parent.glob("**/*.py"))]
    return files.digest_json(
        [sources, jax.__version__, jax.local_devices()[0].client.platform_version]
    )
