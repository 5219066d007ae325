"""For each supported JAX primitive, a rule that adds its ONNX nodes to a graph.

A rule is called as `rule(graph, output, *inputs, **params)`, where `output` has the shape and dtype
of the primitive's first result. It returns the name of the result, or a list of several.
"""

from collections.abc import Callable

from ieam_jax.tools.onnx_export.rules import contractions, elementwise, indexing, reductions

RULES: dict[str, Callable[..., str | list[str]]] = {
    **contractions.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **reductions.RULES,
}
