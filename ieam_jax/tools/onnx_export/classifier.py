"""A classifier as an ONNX model, from uint8 images to probabilities."""

import json
from typing import Any

import jax
import numpy as np
from jax import Array
from onnx import helper

from ieam_jax import kernels
from ieam_jax.config.schema import Kernels
from ieam_jax.kernels.operation import REFERENCE
from ieam_jax.runtime import targets
from ieam_jax.tasks.classifier import Classifier
from ieam_jax.tools.onnx_export.conversion import Model, convert_function

_OUTPUT_NAMES = "probabilities", "scores", "is_unknown"
# The tuned implementations use loops and custom calls, which have no ONNX rules.
_REFERENCE_KERNELS = kernels.Settings(tuple((name, REFERENCE) for name in Kernels.model_fields))


def convert_classifier(classifier: Classifier, columns: np.ndarray) -> Model:
    """`columns` selects the classes. Raises `ConversionError` for code that ONNX cannot express."""
    state, size = classifier.state, classifier.preprocessor.size
    reference = classifier.map_backbones(
        lambda backbone: backbone.with_optional_fields(kernel_settings=_REFERENCE_KERNELS)
    )

    def assess_images(constants: Any, images: Array) -> dict[str, Array]:
        variables, state = constants

        def compute_row(image: Array) -> Array:
            return reference.compute_outputs(variables, image[None])[0]

        # The networks need a static batch size, and vmap takes a symbolic one.
        fields = classifier.assess(state, jax.vmap(compute_row)(images), columns)._asdict()
        return {name: fields[name] for name in _OUTPUT_NAMES if fields[name] is not None}

    image = jax.ShapeDtypeStruct((size, size, 3), np.uint8)
    with targets.trace_for(targets.Target("cpu")), kernels.use_settings(_REFERENCE_KERNELS):
        model = convert_function(assess_images, (classifier.variables, state), "images", image)
    metadata = {
        "labels": [classifier.candidate_names[column] for column in columns],
        "preprocessing": classifier.preprocessor.describe(),
    }
    helper.set_model_props(model.proto, {key: json.dumps(x) for key, x in metadata.items()})
    return model
