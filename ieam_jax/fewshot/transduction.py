"""Adapting any head's scores to its queries, in the whitened head's feature space."""

import dataclasses
from typing import Any

from jax import Array

from ieam_jax.config import few_shot_schema
from ieam_jax.evaluation.transduction import adapt_scores
from ieam_jax.fewshot.heads.base import Features, Head, Labels, Scores, create_head
from ieam_jax.fewshot.heads.whitened import Whitened
from ieam_jax.utils.vectors import compute_class_means, l2_normalize

_SPACE = Whitened()


@dataclasses.dataclass(frozen=True)
class Transductive(Head):
    """Wraps a head for episodes. Each query's scores depend on the others."""

    head: Head

    def fit(self, key: Array, support: Features, labels: Labels, ways: int) -> dict[str, Any]:
        fitted = self.head.fit(key, support, labels, ways)
        return {"head": fitted, "space": fit_space(support, labels, ways)}

    def score(self, fitted: dict[str, Any], queries: Features) -> Scores:
        scores = self.head.score(fitted["head"], queries)
        is_known = queries.__array_namespace__().ones(len(queries), bool)
        return adapt_to_queries(fitted["space"], queries, scores, slice(None), is_known)


def create_test_head(config: few_shot_schema.Head, head: Head | None = None) -> Head:
    """For episodes: `head`, or else the config's, which adapts if the config says so."""
    head = head or create_head(config)
    return Transductive(head) if config.transductive and not head.is_transductive else head


def fit_space(support: Any, labels: Any, class_count: int) -> dict[str, Any]:
    no_key: Any = None
    fitted = _SPACE.fit(no_key, support, labels, class_count)
    sizes = compute_class_means(support[:, :1], labels, class_count)[1]
    return fitted | {"anchors": l2_normalize(fitted["targets"], "float32") * (sizes + 2)}


def adapt_to_queries(
    space: dict[str, Any], queries: Any, scores: Any, columns: Any, is_known: Any
) -> Any:
    """`scores` are any head's, for the classes in `columns`. They keep their scale."""

    def measure_spread(values: Any) -> Any:
        return values.std(axis=1).mean() + 1e-12

    ratio = measure_spread(_SPACE.score(space, queries)[:, columns]) / measure_spread(scores)
    embeddings, anchors = _SPACE.embed(space, queries), space["anchors"][columns]
    return adapt_scores(scores * ratio, embeddings, anchors, _SPACE.default_scale, is_known) / ratio
