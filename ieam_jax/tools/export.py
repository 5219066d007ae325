"""A run's model for use without this package: ONNX, `jax.export`, and a backbone for timm."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np
from jax import Array

from ieam_jax.errors import UserError
from ieam_jax.predictor import Predictor
from ieam_jax.storage import formats
from ieam_jax.tasks.classifier import Classifier
from ieam_jax.tools.onnx_export import serialization
from ieam_jax.tools.onnx_export.classifier import convert_classifier
from ieam_jax.tools.onnx_export.graph import ConversionError
from ieam_jax.utils import files
from ieam_jax.utils.console import logger
from ieam_jax.weights import to_timm
from ieam_jax.weights.timm_backbone import TimmBackbone

_DESCRIPTION = "export.json"
_MAX_BYTES = 2**31 - 2**24  # The artifact is a flatbuffer, which cannot exceed 2 GiB.


def check_output_directory(directory: Path, inputs: Iterable[Path], *, force: bool = False) -> None:
    for path in inputs:  # A run may have started from an earlier export's weights.
        if path.resolve().is_relative_to((directory / "timm").resolve()):
            raise UserError(f"--output would overwrite the input {path}. Give another name.")
    if directory.is_file():
        raise UserError(f"--output must be a directory, and {directory} is a file.")
    if directory.exists() and any(directory.iterdir()) and not (force or _is_export(directory)):
        raise UserError(
            f"{directory} holds other files than an earlier export. Give another --output, or "
            "--force to write into it."
        )


def write_export(predictor: Predictor, directory: Path) -> None:
    """Writes classifier.onnx, classifier.jaxexport, export.json and, for a timm backbone, timm/."""
    if not predictor.classifier.variables:
        raise UserError("This model was fitted to features, so it has no backbone to export.")
    classifier = predictor.classifier.map_backbones(lambda x: x.with_precision("fp32"))
    backbone, size = classifier.backbone, classifier.preprocessor.size
    directory.mkdir(parents=True, exist_ok=True)
    description = {
        "labels": predictor.class_names,
        "input": {"shape": ["batch", size, size, 3], "dtype": "uint8"},
        "preprocessing": classifier.preprocessor.describe(),
        "jax": jax.__version__,
    }
    artifact, onnx_path = directory / "classifier.jaxexport", directory / "classifier.onnx"
    # Older ones would not match the new labels.
    artifact.unlink(missing_ok=True)
    serialization.remove_model(onnx_path)
    formats.EXPORT.write(directory / _DESCRIPTION, description)
    if isinstance(backbone, TimmBackbone):
        variables, preprocessor = (
            classifier.backbone_variables,
            classifier.base.get_preprocessor(backbone),
        )
        to_timm.write_checkpoint(backbone, variables, preprocessor, directory / "timm")
    _write_onnx(classifier, predictor.columns, onnx_path)
    if sum(x.nbytes for x in jax.tree.leaves(classifier.variables)) > _MAX_BYTES:
        logger.info(f"{artifact} was not written: the weights exceed jax.export's limit of 2 GiB.")
        return
    with files.atomic_file(artifact) as partial:
        partial.write_bytes(_export_classifier(classifier, predictor.columns).serialize())


def _write_onnx(classifier: Classifier, columns: np.ndarray, path: Path) -> None:
    try:
        serialization.write_model(convert_classifier(classifier, columns), path)
    except ConversionError as error:
        logger.warning("%s was not written: %s. The other files do not depend on it.", path, error)


def _is_export(directory: Path) -> bool:
    with contextlib.suppress(UserError, FileNotFoundError):
        return {"labels", "preprocessing"} <= formats.EXPORT.read(directory / _DESCRIPTION).keys()
    return False


def _export_classifier(classifier: Classifier, columns: np.ndarray) -> jax.export.Exported:
    size, state = classifier.preprocessor.size, jax.device_put(classifier.head_state)

    def compute_row(image: Array) -> Array:
        return classifier.compute_outputs(classifier.variables, image[None])[0]

    def compute_scores(pixels: Array) -> Array:
        # The networks need a static batch size, and vmap takes a symbolic one.
        return classifier.score(state, jax.vmap(compute_row)(pixels))[:, columns]

    shape = jax.export.symbolic_shape(f"batch, {size}, {size}, 3")
    with jax.default_matmul_precision("highest"):
        export = jax.export.export(jax.jit(compute_scores), platforms=("cpu", "cuda", "tpu"))
        return export(jax.ShapeDtypeStruct(shape, np.uint8))
