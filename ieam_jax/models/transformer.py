"""A transformer's block and its layers."""

import functools
from collections.abc import Callable

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ieam_jax.kernels.attention import attention
from ieam_jax.kernels.attention.reference import compute_weights
from ieam_jax.kernels.dense import dense
from ieam_jax.kernels.mlp import mlp
from ieam_jax.kernels.normalization import EPSILON, layer_norm
from ieam_jax.models.initializers import small_normal


def _apply_swiglu(x: Array) -> Array:
    gate, values = jnp.split(x, 2, axis=-1)
    return values * nn.silu(gate)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_tanh": nn.gelu,
    "quick_gelu": lambda x: x * nn.sigmoid(1.702 * x),
    "swiglu": _apply_swiglu,
}


class DenseParams(nn.Module):
    """A dense layer's kernel and bias, for the operations that take them."""

    @nn.compact
    def __call__(self, inputs: int, outputs: int) -> tuple[Array, Array]:
        return _create_dense_params(self, inputs, outputs)


def _create_dense_params(
    module: nn.Module, inputs: int, outputs: int, use_bias: bool = True
) -> tuple[Array, Array]:
    kernel = module.param("kernel", small_normal, (inputs, outputs))
    if not use_bias:
        return kernel, jnp.zeros(outputs)
    return kernel, module.param("bias", nn.initializers.zeros, (outputs,))


class Dense(nn.Module):
    features: int
    fp8: bool = False
    use_bias: bool = True

    @nn.compact
    def __call__(self, rows: Float[Array, "rows inputs"]) -> Float[Array, "rows features"]:
        params = _create_dense_params(self, rows.shape[1], self.features, self.use_bias)
        return dense(rows, *params, fp8=self.fp8)


class LayerNorm(nn.Module):
    epsilon: float = EPSILON

    @nn.compact
    def __call__(self, x: Float[Array, "rows width"]) -> tuple[Array, Array]:
        """The normalized rows, and `x` for the residual connection."""
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        if self.epsilon == EPSILON:
            return layer_norm(x, scale, bias)
        # Scaling the input by c has the effect of dividing the kernel's epsilon by c².
        return layer_norm(x * (EPSILON / self.epsilon) ** 0.5, scale, bias)[0], x


def apply_mlp(rows: Array, hidden_width: int, activation: str, fp8: bool = False) -> Array:
    """Its layers belong to the calling module."""
    width = rows.shape[1]
    if activation == "gelu":
        first = DenseParams(name="mlp_in")(width, hidden_width)
        return mlp(rows, first, DenseParams(name="mlp_out")(hidden_width, width), fp8=fp8)
    hidden = ACTIVATIONS[activation](Dense(hidden_width, fp8, name="mlp_in")(rows))
    return Dense(width, fp8, name="mlp_out")(hidden)


def resample_positions(
    positions: Float[Array, "rows columns width"], grid: tuple[int, int]
) -> Float[Array, "new_rows new_columns width"]:
    """Fits position embeddings to another grid of patches, as timm does."""
    return jax.image.resize(positions, (*grid, positions.shape[-1]), "cubic", antialias=True)


def project_patches(
    images: Array, size: int, width: int, name: str = "patches"
) -> Float[Array, "batch rows columns width"]:
    """Pixels past the last complete patch are ignored. The layer belongs to the calling module."""
    rows, columns = images.shape[1] // size, images.shape[2] // size
    images = images[:, : rows * size, : columns * size]
    patches = einops.rearrange(images, "b (r y) (c x) k -> (b r c) (y x k)", y=size, x=size)
    return Dense(width, name=name)(patches).reshape(len(images), rows, columns, width)


def embed_patches(images: Array, positions: Array, size: int) -> Float[Array, "batch tokens width"]:
    patches = project_patches(images, size, positions.shape[-1])
    batch, rows, columns, width = patches.shape
    positions = resample_positions(positions, (rows, columns))
    return patches.reshape(batch, -1, width) + positions.reshape(-1, width)


def compute_rotary_angles(
    rows: int, columns: int, head_width: int
) -> Float[np.ndarray, "patches half_head_width"]:
    """DINOv3's: each patch's center in [-1, 1]², times frequencies from 1 down to 1/100."""
    axes = ((2 * np.arange(side) + 1) / side - 1 for side in (rows, columns))
    centers = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    frequencies = 100.0 ** -np.linspace(0, 1, head_width // 4, endpoint=False)
    return (2 * np.pi * centers[..., None] * frequencies).reshape(rows * columns, -1)


def _rotate(x: Float[Array, "batch tokens heads channels"], angles: Array) -> Array:
    """Rotates each pair of a channel in the first half and its partner in the second."""
    angles = angles[: x.shape[1], None]
    (first, second), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


class Block(nn.Module):
    """A pre-norm block. `unbiased` names the attention's projections that have no bias."""

    heads: int
    mlp_width: int
    class_token_only: bool
    activation: str = "gelu"
    epsilon: float = EPSILON
    layer_scale: bool = False
    causal: bool = False
    unbiased: tuple[str, ...] = ()
    fp8: bool = False

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch tokens width"], angles: Array | None = None
    ) -> tuple[Float[Array, "batch queries width"], Float[Array, "batch tokens"]]:
        """Also returns the class token's attention, averaged over the heads.

        `angles` are rotary position embeddings, with a row per token.
        """
        batch, _, width = x.shape

        def apply_dense(name: str, rows: Array) -> Array:
            return Dense(width, self.fp8, name not in self.unbiased, name=name)(rows)

        def project_heads(name: str, rows: Array) -> Array:
            pattern = "(b t) (h d) -> b t h d"
            return einops.rearrange(apply_dense(name, rows), pattern, b=batch, h=self.heads)

        context, x = LayerNorm(self.epsilon, name="attention_norm")(x.reshape(-1, width))
        queries = context
        if self.class_token_only:
            x, queries = (rows.reshape(batch, -1, width)[:, 0] for rows in (x, context))
        query, key = project_heads("query", queries), project_heads("key", context)
        if angles is not None:
            query, key = _rotate(query, angles), _rotate(key, angles)
        class_attention = compute_weights(query[:, :1], key)[:, :, 0].mean(axis=1)
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "attention", compute_weights(query, key))
        attend = (
            functools.partial(jax.nn.dot_product_attention, is_causal=True)
            if self.causal
            else attention
        )
        y = attend(query, key, project_heads("value", context)).reshape(-1, width)
        x += self._apply_layer_scale("attention_scale", apply_dense("attention_out", y))

        y, x = LayerNorm(self.epsilon, name="mlp_norm")(x)
        y = apply_mlp(y, self.mlp_width, self.activation, self.fp8)
        x += self._apply_layer_scale("mlp_scale", y)
        return x.reshape(batch, -1, width), class_attention

    def _apply_layer_scale(self, name: str, y: Array) -> Array:
        if not self.layer_scale:
            return y
        return (y * self.param(name, nn.initializers.constant(1e-5), y.shape[-1:])).astype(y.dtype)
