"""The papers' results, as printed. Several H values are not the harmonic mean of their S and U."""

from ieam_jax.config.few_shot_schema import FewShotConfig
from ieam_jax.config.schema import Config
from ieam_jax.config.zero_shot_schema import ZeroShotConfig

_DATA = ("awa2", "cub", "sun")
# "S/U/H" for each data set, by family of backbone and rotation sources.
_ZERO_SHOT = {
    ("resnet", "none"): ("66.7/40.1/50.1", "59.5/52.3/55.7", "35.5/28.8/31.8"),
    ("resnet", "seen"): ("74.1/45.9/56.8", "62.7/54.5/58.3", "36.3/31.9/33.9"),
    ("vit", "none"): ("//65.8", "//", "//"),
    ("vit", "seen"): ("89.9/53.7/67.2", "73.8/68.6/71.1", "54.7/48.2/51.3"),
    ("resnet", "seen+unseen"): ("79.9/44.2/56.4", "60.1/56.0/58.0", "35.0/33.1/33.7"),
    ("vit", "seen+unseen"): ("87.3/56.8/68.8", "74.2/68.9/71.1", "54.7/50.0/52.2"),
    ("resnet", "pascal"): ("72.0/44.3/54.8", "62.5/53.1/57.4", "35.6/30.3/33.1"),
    ("vit", "pascal"): ("88.1/51.8/65.2", "73.4/68.0/70.6", "55.2/46.3/50.6"),
    ("resnet", "pascal+unseen"): ("75.1/46.5/57.4", "62.9/54.4/58.4", "33.7/32.7/33.2"),
    ("vit", "pascal+unseen"): ("89.8/53.2/66.8", "73.0/69.7/71.3", "53.9/51.0/52.4"),
    ("resnet", "pascal+seen"): ("73.1/44.5/55.4", "62.5/53.2/57.5", "36.6/30.1/33.1"),
    ("vit", "pascal+seen"): ("91.2/51.6/65.9", "73.7/68.8/71.1", "54.2/46.9/50.9"),
}
# The same by head, on ResNet-101's features and with γ = 0 (Xian et al.).
BASELINES = {
    "eszsl": ("77.8/5.9/11.0", "63.8/12.6/21.0", "27.9/11.0/15.8"),
    "sae": ("82.2/1.1/2.2", "54.0/7.8/13.6", "18.0/8.8/11.8"),
    "ale": ("81.8/14.0/23.9", "62.8/23.7/34.4", "33.1/21.8/26.3"),
}
# "1-shot/5-shot" on CUB, by backbone, similarity, pooling, dropout and its position.
_FEW_SHOT = {
    ("attnconv6", "scalar", "max", 0.3, "blocks"): "/67.01 ± 0.72",
    ("attnconv6", "additive", "max", 0.3, "end"): "66.12 ± 0.94/82.75 ± 0.58",
    ("attnconv6", "matmul", "max", 0.3, "end"): "/58.25 ± 0.77",
    ("attnconv6", "additive", "lp", 0.3, "end"): "/78.50 ± 0.67",
    ("attnconv6", "priority", "max", 0.3, "end"): "56.09 ± 0.82/",
    ("attnconv4", "additive", "max", 0.3, "end"): "61.84 ± 0.88/",
    ("attnconv4", "additive", "max", 0.5, "end"): "61.70 ± 0.92/",
    ("attnconv4", "priority", "max", 0.3, "end"): "/75.69 ± 0.70",
    ("attnconv4", "priority, kaiming", "max", 0.3, "end"): "56.45 ± 0.89/",
}
_CHEN_ET_AL = {"conv4": "60.53/79.34", "conv6": "66.00/82.02"}

_ZERO_SHOT_BACKBONES = ("vit_large_patch16_224", "resnet101")


def get_figures(config: Config, family: str) -> dict[str, str]:
    """The published row for a config, by metric. Empty if there is none."""
    metrics, text = ["S", "U", "H"], ""
    if isinstance(config, ZeroShotConfig):
        row = BASELINES.get(config.head.kind)
        if config.head.kind == "attributes":
            row = _ZERO_SHOT.get((family, config.rotation.sources))
        is_comparable = config.data.name in _DATA and not config.uses_names
        text = row[_DATA.index(config.data.name)] if row and is_comparable else ""
    elif isinstance(config, FewShotConfig) and _has_published_protocol(config):
        metrics, name, network = ["1-shot", "5-shot"], config.model.backbone, config.network
        similarity: str = network.similarity
        if (similarity, network.priority_init) == ("priority", "kaiming"):
            similarity = "priority, kaiming"
        key = name, similarity, network.pooling, network.dropout, network.dropout_at
        text = _CHEN_ET_AL.get(name) or _FEW_SHOT.get(key, "")
    return {name: value for name, value in zip(metrics, text.split("/"), strict=False) if value}


def _has_published_protocol(config: FewShotConfig) -> bool:
    """Wertheimer et al.'s rows are left out, since their split of CUB has other test classes."""
    is_balanced = config.test.ways == 5 and config.test.concentration is None
    is_cub = config.data.name == "cub" and not config.data.test_name
    return is_balanced and is_cub and config.recipe not in ("frn", "protonet")


def has_published_backbone(config: Config, family: str) -> bool:
    if isinstance(config, ZeroShotConfig) and config.head.kind in BASELINES:
        return not config.uses_images
    if isinstance(config, FewShotConfig):
        return (
            family == "convnet"
            and config.model.image_size in (None, 84)
            and config.network.kernel_size == 3
        )
    architecture = config.model.backbone.removeprefix("timm/").partition(".")[0]
    return (
        architecture in _ZERO_SHOT_BACKBONES
        and config.model.pretrained
        and config.model.image_size == 224
    )
