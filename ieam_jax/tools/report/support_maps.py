"""Which regions of an image support its predicted class.

The head gives a direction in feature space that favors the class, and each position of the
backbone's feature map is projected on it. No gradient passes through the backbone.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, UInt8

from ieam_jax.errors import UserError
from ieam_jax.tasks.classifier import Classifier, HeadState
from ieam_jax.utils.resampling import resize_images
from ieam_jax.weights.backbone import Backbone, Variables

_INTEGRATION_STEPS = 16


class SupportMap(NamedTuple):
    class_name: str
    weights: Float[np.ndarray, "rows columns"]  # All are at least 0.


class UnsupportedBackboneError(UserError):
    """The backbone's features cannot be related to its feature map."""


class _Activations(NamedTuple):
    features: Float[Array, " features"]
    feature_map: Float[Array, "rows columns channels"]
    attention: Float[Array, "rows columns"] | None


def has_misleading_rollout(backbone: Backbone) -> bool:
    """ViTs with layer scale, such as DINOv2 and DeiT III, pile attention on arbitrary patches."""
    return getattr(backbone.network, "layer_scale", False)


def compute_support_maps(
    classifier: Classifier, images: Sequence[UInt8[np.ndarray, "size size 3"]]
) -> list[SupportMap]:
    """`images` are preprocessed. The baseline is a blank image of the backbone's mean color.

    Names decide the class too, but not its map, so a class with only a name has an empty one.
    """
    model, classifier = classifier, classifier.base
    if "pooled" not in inspect.signature(type(classifier.backbone.network).__call__).parameters:
        raise UnsupportedBackboneError("A support map needs a backbone that takes pooled=False.")
    variables, state = jax.device_put((classifier.variables, classifier.head_state))
    activate = jax.jit(functools.partial(_compute_activations, classifier))
    attribute = jax.jit(functools.partial(_attribute_prediction, classifier))
    blank = np.empty_like(images[0])
    blank[:] = np.round(255 * np.array(classifier.backbone.mean))
    columns: Sequence[int | None] = [None] * len(images)
    if model is not classifier:
        outputs = jax.jit(model.compute_outputs)(model.variables, np.stack(images))
        columns = model.predict_columns(np.asarray(outputs)).tolist()
    baseline, names = activate(variables, blank), model.candidate_names
    results = [
        attribute(variables, state, baseline, activate(variables, image), column)
        for image, column in zip(images, columns, strict=True)
    ]
    return [SupportMap(names[column], weights) for column, weights in jax.device_get(results)]


def _compute_activations(
    classifier: Classifier, variables: Variables, image: Array
) -> _Activations:
    """XLA merges the layers that the two forward passes share."""
    captured = []

    def capture(compute_features: Callable[[], Array]) -> Array:
        captured.append(compute_features())
        return captured[0]

    _compute_outputs(classifier, variables, image[None], capture)
    backbone = classifier.backbone
    (feature_map,), collections = backbone.network.apply(
        dataclasses.replace(classifier, variables=variables).backbone_variables,
        backbone.normalise(resize_images(image[None], backbone.image_size)),
        train=False,
        pooled=False,
        mutable=["intermediates"] if backbone.attention_kind == "global" else [],
    )
    attention = None
    if backbone.attention_kind == "global":
        last_block = collections["intermediates"][f"block_{backbone.network.depth - 1}"]
        rows, columns, _ = feature_map.shape
        from_class_token = last_block["attention"][0][0, :, 0, -rows * columns :]
        attention = from_class_token.mean(axis=0, dtype=jnp.float32).reshape(rows, columns)
    return _Activations(captured[0][0], feature_map, attention)


def _attribute_prediction(
    classifier: Classifier,
    variables: Variables,
    state: HeadState,
    baseline: _Activations,
    activations: _Activations,
    given_column: Array | None,
) -> tuple[Array, Array]:
    """The given or else the predicted column of the scores, and each position's support for it."""
    size = classifier.backbone.image_size
    unused_pixels = jnp.zeros((1, size, size, 3), jnp.uint8)

    def score(features: Array) -> Array:
        outputs = _compute_outputs(classifier, variables, unused_pixels, lambda _: features)
        return classifier.score(state, outputs)

    def sum_margins(features: Array) -> Array:
        scores = score(features)
        return (scores[:, column] - scores.mean(axis=1)).sum()

    column = score(activations.features[None]).argmax() if given_column is None else given_column
    # Integrated gradients (Sundararajan et al.). At the image alone, a cosine's gradient is
    # orthogonal to the features, and a softmax's has vanished.
    fractions = (jnp.arange(_INTEGRATION_STEPS)[:, None] + 0.5) / _INTEGRATION_STEPS
    path = baseline.features + fractions * (activations.features - baseline.features)
    direction = jax.grad(sum_margins)(path).mean(axis=0)
    weights = jnp.maximum(_project(direction, baseline, activations), 0)
    return column, weights * (column < len(classifier.candidate_names))


def _project(direction: Array, baseline: _Activations, activations: _Activations) -> Array:
    _, feature_map, attention = activations
    channel_count = feature_map.shape[-1]
    if attention is not None:
        # All parts of a ViT's readout are tokens after the final norm, as the patches are.
        return attention * (feature_map @ direction.reshape(-1, channel_count).sum(axis=0))
    if feature_map.ndim != 3 or len(direction) not in (channel_count, feature_map.size):
        raise UnsupportedBackboneError(
            f"A support map needs features that are the pooled or the flattened feature map. This "
            f"backbone has {len(direction)} features, and a map of shape {feature_map.shape}."
        )
    shape = feature_map.shape if len(direction) == feature_map.size else (channel_count,)
    return ((feature_map - baseline.feature_map) * direction.reshape(shape)).sum(axis=-1)


def _compute_outputs(
    classifier: Classifier,
    variables: Variables,
    pixels: Array,
    replace_features: Callable[[Callable[[], Array]], Array],
) -> Array:
    """The classifier's outputs, with the backbone's call wrapped by `replace_features`."""
    if classifier.preprocessor.size != classifier.backbone.image_size:  # A zoom makes two calls.
        return replace_features(lambda: classifier.compute_outputs(variables, pixels))

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        is_backbone = type(context.module) is type(classifier.backbone.network)
        if is_backbone and context.method_name == "__call__":
            return replace_features(lambda: call(*args, **kwargs))
        return call(*args, **kwargs)

    with nn.intercept_methods(intercept):
        return classifier.compute_outputs(variables, pixels)
