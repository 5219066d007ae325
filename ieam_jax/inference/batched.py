"""Running a network over many images, on all devices."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from ieam_jax import hosts
from ieam_jax.data.dataset import Dataset
from ieam_jax.data.image_sources import ImageSource
from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.errors import DIVERGENCE_ADVICE, UserError
from ieam_jax.runtime import devices, memory, targets
from ieam_jax.runtime.parallel import compile_data_parallel
from ieam_jax.training.batch_sizes import choose_micro_batch_size
from ieam_jax.utils import console
from ieam_jax.weights.backbone import Backbone, Variables

_MAX_PADDING_FRACTION = 1 / 8
_DEFAULT_BATCH_SIZE = 64
_LARGE_BATCH_SIZES = (256, 1024)
_MAX_BATCH_BYTES = 2**26  # Per device. The loader holds two batches per thread.

PaddedBatch = tuple[int, Array]  # The number of real rows, and an array that starts with them.


def list_inference_batch_sizes(backbone: Backbone) -> list[int]:
    """The sizes per device that fit in a quarter of its memory, ascending from the default one."""
    cost, max_size = backbone.cost, None
    if memory_bytes := targets.get_memory_bytes():
        max_size = memory_bytes // 4 // cost.inference_bytes
    default = choose_micro_batch_size(_DEFAULT_BATCH_SIZE, cost.token_count, None, max_size)
    limit = min(max_size or 0, _MAX_BATCH_BYTES // (3 * backbone.image_size**2))
    return [default, *(size for size in _LARGE_BATCH_SIZES if size <= limit)]


class Inference:
    """Applies `forward_fn(variables, uint8 images)`, in batches of one shape per job.

    The shape depends on the backbone, the hardware and the job's image count alone, so a job gives
    the same bits whenever it is repeated. With `fixed_shape`, the image count has no effect either.

    Attributes:
        batch_sizes: the sizes for jobs of several images, over all local devices, ascending.
    """

    def __init__(
        self,
        forward_fn: Callable[[Variables, Array], Array],
        backbone: Backbone,
        preprocessor: Preprocessor,
        strategy: str = "pmap",
        *,
        fixed_shape: bool = False,
    ) -> None:
        self.apply = compile_data_parallel(forward_fn, strategy)
        self.preprocessor, self._kernel_dtype = preprocessor, backbone.kernel_dtype
        self._fixed_shape, self._device_count = fixed_shape, devices.get_device_count(local=True)
        sizes = list_inference_batch_sizes(backbone)[: 1 if fixed_shape else None]
        self.batch_sizes = [size * self._device_count for size in sizes]

    @property
    def max_batch_size(self) -> int:
        return self.batch_sizes[-1]

    def choose_batch_size(self, image_count: int) -> int:
        """The largest size that adds little padding to a job, or else the default one."""
        if image_count == 1 and not self._fixed_shape:
            return self._device_count
        max_padding = _MAX_PADDING_FRACTION * image_count
        sizes = [size for size in self.batch_sizes if -image_count % size <= max_padding]
        return max(sizes, default=self.batch_sizes[0])

    def __call__(self, variables: Variables, dataset: Dataset, split: np.ndarray) -> np.ndarray:
        """One row per image of the split, in its order. Each host computes a shard of them."""
        batches = self.load_batches(dataset, _get_padded_shard(split))
        return np.asarray(self._compute_rows(variables, batches, split))

    def bind_split(self, dataset: Dataset, split: np.ndarray) -> Callable[[Variables], Array]:
        """The same as a function of the variables, whose result stays on the devices.

        The images stay there too if they fit.
        """
        shard = _get_padded_shard(split)
        if 2 * len(shard) * 3 * self.preprocessor.size**2 > memory.get_dataset_budget_bytes():
            from ieam_jax.data import loader

            decode = loader.BatchDecoder(self.preprocessor, cache=True)
            return lambda x: self._compute_rows(x, self.load_batches(dataset, shard, decode), split)
        get_batches = functools.cache(lambda: list(self.load_batches(dataset, shard)))
        return lambda variables: self._compute_rows(variables, get_batches(), split)

    def load_batches(
        self,
        dataset: ImageSource,
        split: np.ndarray,
        decode: Any = None,
    ) -> Iterator[PaddedBatch]:
        from ieam_jax.data import loader  # Grain is slow to import, and `predict` does without.

        decode = decode or loader.BatchDecoder(self.preprocessor, cache=False)
        size = self.choose_batch_size(len(split))
        batches = loader.batch_in_order(dataset, split, decode, size)
        with loader.prefetch(batches.map(lambda x: pad_batch(x, size))) as iterator:
            yield from iterator

    def put_on_devices(self, variables: Variables) -> Variables:
        """Also casts the backbone's kernels, so that no batch has to."""

        def cast_kernel(path: tuple, x: np.ndarray) -> np.ndarray:
            is_kernel = path[-1].key == "kernel" and not path[-2].key.endswith("_head")
            return x.astype(self._kernel_dtype, copy=False) if is_kernel else x

        return put_replicated(jax.tree.map_with_path(cast_kernel, variables))

    def dispatch(
        self, variables: Variables, batches: Iterable[PaddedBatch]
    ) -> Iterator[PaddedBatch]:
        """Each batch's outputs on the devices, given the variables from `put_on_devices`."""
        return run_ahead((count, self.apply(variables, pixels)) for count, pixels in batches)

    def compute_outputs(
        self, variables: Variables, batches: Iterable[PaddedBatch]
    ) -> Iterator[np.ndarray]:
        """The same on the host, without the padding."""
        for count, outputs in self.dispatch(variables, batches):
            rows = np.array(outputs)[:count]
            check_finite(np.isfinite(rows).all())
            yield rows

    def _compute_rows(
        self, variables: Variables, batches: Iterable[PaddedBatch], split: np.ndarray
    ) -> Array:
        variables, image_count = self.put_on_devices(variables), len(_get_padded_shard(split))
        if hosts.is_multihost() or targets.is_cpu():  # A CPU has no transfer to save.
            outputs = self.compute_outputs(variables, batches)
            rows = np.concatenate(list(console.track_batches("evaluate", outputs, image_count)))
            return cast(Array, hosts.all_gather(rows)[: len(split)])
        padded = (x.block_until_ready() for _, x in self.dispatch(variables, batches))
        joined = jnp.concatenate(list(console.track_batches("evaluate", padded, image_count)))
        check_finite(jnp.isfinite(joined[:image_count]).all())
        return joined[:image_count]


def pad_batch(pixels: np.ndarray, batch_size: int) -> PaddedBatch:
    count = len(pixels)
    if count < batch_size:
        pixels = np.pad(pixels, [(0, batch_size - count), (0, 0), (0, 0), (0, 0)])
    return count, jax.device_put(pixels, devices.get_batch_sharding(local=True))


def put_replicated[T](tree: T) -> T:
    return jax.device_put(tree, devices.get_shardings(local=True))


def run_ahead[T](items: Iterable[T]) -> Iterator[T]:
    """Produces the next item before it yields one, so that devices work while the host reads."""
    pending = collections.deque[T]()
    for item in items:
        pending.append(item)
        if len(pending) > 1:
            yield pending.popleft()
    yield from pending


def check_finite(is_finite: ArrayLike) -> None:
    if not is_finite:
        raise UserError(f"The network's outputs are not finite. {DIVERGENCE_ADVICE}")


def _get_padded_shard(split: np.ndarray) -> np.ndarray:
    """This host's images. Some are repeated, so that all hosts have equally many."""
    return hosts.get_process_shard(np.resize(split, len(split) + -len(split) % jax.process_count()))
