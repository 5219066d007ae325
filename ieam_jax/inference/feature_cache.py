"""A fixed backbone's features of a data set's images, each computed once and then cached."""

import functools
import itertools
from collections.abc import Iterator

import jax
import numpy as np
import PIL
from jaxtyping import Float

from ieam_jax import hosts
from ieam_jax.data.image_sources import ImageSource
from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.inference import row_cache
from ieam_jax.inference.batched import Inference
from ieam_jax.runtime import devices
from ieam_jax.storage.arrays import digest_arrays
from ieam_jax.training import duration
from ieam_jax.utils import console, files
from ieam_jax.utils.caches import get_cache_directory
from ieam_jax.weights.backbone import DEFAULT_READOUT, Backbone, Readout, Variables

# It must change when the same image, weights and settings come to give other features.
_VERSION = 1
_IMAGES_PER_FILE = 1024
_RESIZE_KEYS = {"stretch": "stretched", "center_crop": "centre"}


def compute_cache_key(
    backbone: Backbone, variables: Variables, preprocessor: Preprocessor, readout: Readout
) -> str:
    """The values that features depend on, besides the image."""
    pixels = [_RESIZE_KEYS.get(preprocessor.method, preprocessor.method), PIL.__version__]
    if preprocessor.size != backbone.image_size:
        pixels.append(f"size {preprocessor.size}")
    if backbone.decoding_version > 1:
        pixels.append(f"decoding {backbone.decoding_version}")
    arithmetic = backbone.precision, devices.describe_devices()["kind"], jax.__version__
    weights = digest_arrays(variables)
    return files.digest_json([weights, backbone.to_dict(), readout.to_dict(), pixels, arithmetic])


class FeatureCache:
    """Images are identified by their content, so a changed data set costs only its new images."""

    def __init__(
        self,
        backbone: Backbone,
        variables: Variables,
        preprocessor: Preprocessor,
        strategy: str,
        readout: Readout = DEFAULT_READOUT,
    ) -> None:
        forward_fn = functools.partial(backbone.compute_features, readout=readout)
        preprocessor = readout.adjust_preprocessor(preprocessor)
        # An image's features must not depend on how many others were missing with it.
        self._inference = Inference(forward_fn, backbone, preprocessor, strategy, fixed_shape=True)
        self._variables = variables
        key = compute_cache_key(backbone, variables, preprocessor, readout)
        self.directory = get_cache_directory("features") / f"v{_VERSION}" / key

    def __call__(
        self, dataset: ImageSource, split: np.ndarray
    ) -> Float[np.ndarray, "images features"]:
        digests = [bytes.fromhex(dataset.get_digest(index)) for index in split]
        return hosts.run_primary_first(
            lambda: row_cache.get_rows(
                self.directory, digests, lambda rows: self._compute_rows(dataset, split[rows])
            )
        )

    def _compute_rows(self, dataset: ImageSource, indices: np.ndarray) -> Iterator[np.ndarray]:
        inference = self._inference
        batches = inference.load_batches(dataset, indices)
        outputs = inference.compute_outputs(inference.put_on_devices(self._variables), batches)
        outputs = duration.time_batches(outputs, len(indices))
        outputs = console.track_batches("features", outputs, len(indices))
        batches_per_file = max(_IMAGES_PER_FILE // inference.max_batch_size, 1)
        return map(np.concatenate, itertools.batched(outputs, batches_per_file))
