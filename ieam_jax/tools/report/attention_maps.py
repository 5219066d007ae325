"""Where a trained backbone attends, as arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt8

from ieam_jax.utils.resampling import resize_images
from ieam_jax.weights.backbone import Backbone, Variables

Images = Sequence[UInt8[np.ndarray, "size size 3"]]


def compute_rollout(
    backbone: Backbone, variables: Variables, images: Images
) -> list[Float[np.ndarray, "rows columns"]]:
    """The fraction of a ViT's class token that comes from each patch (Abnar and Zuidema)."""
    backbone = backbone.with_fields(kept_patches=1.0)  # Every patch needs an entry in the map.
    network = backbone.network

    def propagate_class_token(blocks: list[Any]) -> Array:
        fractions = jnp.zeros(backbone.cost.token_count).at[0].set(1)
        for block in reversed(blocks):
            # Half of a token bypasses the attention, on the residual path.
            weights = block["attention"][0][0].mean(axis=0)
            attended = jnp.matmul(fractions[: len(weights)], weights, precision="highest")
            fractions = (fractions + attended) / 2
        return fractions[1 + network.registers :].reshape(network.grid)

    return _map_intermediates(backbone, variables, images, propagate_class_token)


def compute_neighbor_weights(
    backbone: Backbone, variables: Variables, images: Images
) -> list[list[tuple[Float[np.ndarray, "kernel kernel"], Float[np.ndarray, "height width"]]]]:
    """For each image and SASA block, each neighbor's mean weight, and each pixel's largest."""

    def summarize(blocks: list[Any]) -> list[tuple[Array, Array]]:
        weights = [block["layer"]["attention"][0][0] for block in blocks]
        return [(x.mean(axis=(2, 3, 4)), x.max(axis=(0, 1)).mean(axis=-1)) for x in weights]

    return _map_intermediates(backbone, variables, images, summarize)


def _map_intermediates(
    backbone: Backbone, variables: Variables, images: Images, summarize: Callable[[list[Any]], Any]
) -> list[Any]:
    network = backbone.network

    @jax.jit
    def summarize_image(variables: Variables, image: Array) -> Any:
        pixels = backbone.normalise(resize_images(image[None], backbone.image_size))
        collections = network.apply(variables, pixels, train=False, mutable="intermediates")[1]
        return summarize([collections["intermediates"][f"block_{n}"] for n in range(network.depth)])

    variables = jax.device_put(variables)
    return [jax.device_get(summarize_image(variables, image)) for image in images]
