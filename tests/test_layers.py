"""Rules about the source itself."""

import ast
import re

from tests.helpers import ROOT

SOURCES = sorted((ROOT / "ieam_jax").glob("**/*.py"))


# Imports point down this list, or stay within a layer.
LAYERS = [
    {"main", "cli", "api", "estimators", "plugins"},
    {"tools"},
    {"runs", "predictor"},
    {"zsl", "fewshot", "names"},
    {"tasks"},
    {"evaluation"},
    {"training", "inference", "weights"},
    {"models", "data"},
    {"kernels"},
    {"config", "runtime", "storage", "hosts", "registry", "errors", "utils"},
]
FORBIDDEN = {
    "zsl": {"fewshot", "names"},
    "fewshot": {"zsl", "names"},
    "names": {"zsl", "fewshot"},
    "models": {"config", "data", "storage"},
    "data": {"models", "kernels"},
}


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_follow_the_layers():
    depths = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
    for path in SOURCES:
        package = path.relative_to(ROOT / "ieam_jax").parts[0].removesuffix(".py")
        imported = {x.split(".")[1] for x in list_imports(path) if x.startswith("ieam_jax.")}
        if package != "__init__":
            assert all(depths[name] >= depths[package] for name in imported), path
            assert not imported & FORBIDDEN.get(package, set()), path


def test_only_the_registry_knows_the_backbone_families():
    networks = ("vit", "resnet", "convnet", "convnext")
    prefixes = ("ieam_jax.weights.families", *(f"ieam_jax.models.{name}" for name in networks))
    for path in SOURCES:
        if path.parent.name not in ("families", "models"):
            assert not any(name.startswith(prefixes) for name in list_imports(path)), path
            assert not re.search(r"\.family (==|!=|in) ", path.read_text()), path


def test_nothing_can_load_a_pickle():
    loaders = {"pickle", "cloudpickle", "dill", "joblib", "marshal", "shelve", "torch"}
    for path in SOURCES:
        assert not loaders & {name.partition(".")[0] for name in list_imports(path)}, path
        assert not re.search(r"allow_pickle|\bnp\.load\(", path.read_text()), path
