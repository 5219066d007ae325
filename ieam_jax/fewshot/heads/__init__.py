"""Classifiers for a few labelled features, one module each. They fit, and then score queries."""

from ieam_jax.fewshot.heads.base import Head
from ieam_jax.fewshot.heads.baseline_plus_plus import BaselinePlusPlus
from ieam_jax.fewshot.heads.centered_cosine import CentredCosine
from ieam_jax.fewshot.heads.logistic import Logistic
from ieam_jax.fewshot.heads.prototypes import Prototypes
from ieam_jax.fewshot.heads.whitened import Whitened

__all__ = ["BaselinePlusPlus", "CentredCosine", "Head", "Logistic", "Prototypes", "Whitened"]
