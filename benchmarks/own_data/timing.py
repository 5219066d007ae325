"""The time of each step after the features, on synthetic ones."""

import tempfile
import time
from collections.abc import Callable

import numpy as np

from ieam_jax import FewShotClassifier, ZeroShotClassifier
from ieam_jax.tools.audit import audit_features

_WIDTH, _ATTRIBUTE_COUNT = 384, 64


def time_steps(image_count: int, class_count: int) -> dict[str, float]:
    """In seconds. `fit` includes the cross-validation and the calibration."""
    rng = np.random.default_rng(0)
    attributes = rng.random((class_count + class_count // 4, _ATTRIBUTE_COUNT))
    means = attributes @ rng.normal(size=(_ATTRIBUTE_COUNT, _WIDTH))
    labels = np.arange(image_count) % class_count
    features = (means[labels] + rng.normal(0, 8, (image_count, _WIDTH))).astype(np.float32)
    seconds = {}

    def record(name: str, function: Callable[..., object], *args: object, **kwargs: object) -> None:
        start = time.perf_counter()
        function(*args, **kwargs)
        seconds[name] = round(time.perf_counter() - start, 2)

    zero_shot = ZeroShotClassifier(dict(enumerate(attributes)))
    for name, model in ("few_shot", FewShotClassifier()), ("zero_shot", zero_shot):
        record(f"{name}_fit", model.fit, features, labels)
        record(f"{name}_probabilities", model.predict_proba, features)
        record(f"{name}_adapt", model.predict, features, adapt=True)
        with tempfile.TemporaryDirectory() as directory:
            record(f"{name}_save", model.save, directory)
    record("audit", audit_features, features, labels, np.zeros((0, 2), int))
    return seconds
