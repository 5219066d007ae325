import copy
import dataclasses
import re

import pytest

from ieam_jax import config as configs
from ieam_jax.config.fields import flatten
from ieam_jax.config.loading import list_shipped
from ieam_jax.config.reference import format_reference
from ieam_jax.config.validation import apply_family_defaults, validate_config
from ieam_jax.errors import UserError
from ieam_jax.runs.naming import get_default_path
from ieam_jax.runs.preparation import check_config, check_new_run
from ieam_jax.weights.initial import create_backbone
from tests.helpers import ROOT, UserData, load_config, train


def test_name_a_file_and_a_recipe():
    assert configs.load("cub") == configs.load(f"{ROOT}/configs/cub.py:paper")
    assert configs.load("cub:released").loss.kind == "cross_entropy"


def test_overrides_take_their_fields_types():
    texts = {
        "seed": "3",
        "score.gamma": "-1e-1",
        "data.flip": "false",
        "optimizer.decay_epoch": "None",
    }
    fields = flatten(configs.load("cub:released", texts))
    assert [fields[name] for name in texts] == [3, -0.1, False, None]


@pytest.mark.parametrize(
    ("field", "text", "message"),
    [
        ("train.epoch", "3", "Did you mean train.epochs"),
        ("train.epochs", "2.5", "must be an integer"),
        ("train.epochs", "0", "must be above 0"),
        ("head.kind", "nearest", "There is no zero-shot head 'nearest', only"),
        ("loss.options.margin", "1", "There is no loss.options.margin"),
        ("model.options.width", "1", "takes no model.options"),
        ("head.kind", "gaussian", "trains nothing"),
        ("train.epochs", "none", "must be an integer, at least 0, not None"),
        ("data.flip", "maybe", "must be True or False"),
        ("optimizer.backbone.rate", "nan", "must be a finite number"),
        ("rotation.sources", "all", "must be none, or any of pascal, seen"),
        ("rotation.sources", "none+seen", "must be none, or any of"),
        ("rotation.sources", "", "must be none, or any of"),
        ("rotation.sources", "folder", "Give its path as rotation.folder"),
        ("rotation.pascal", "voc", "Add pascal to rotation.sources"),
        ("recipe", "released", "cub:released"),
    ],
)
def test_invalid_field_is_named(field, text, message):
    with pytest.raises(UserError, match=message):
        check_config_dict(configs.load("cub", {field: text}))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = 1", "must define get_config"),
        ("def get_config(): return 3", "must return a config"),
        (
            "from ieam_jax.config import zero_shot\ndef get_config(): zero_shot().train.epoch = 1",
            "epochs",
        ),
    ],
)
def test_invalid_config_file(tmp_path, body, message):
    (tmp_path / "mine.py").write_text(body)
    with pytest.raises(UserError, match=message):
        configs.load(str(tmp_path / "mine.py"))


def test_default_directory_follows_the_config_but_not_its_length():
    def directory(**overrides):
        return get_default_path(load_config("cub", overrides))

    assert str(directory()).startswith("runs/cub-paper-vit_large_patch16_224-")
    assert directory(**{"train.epochs": "3", "train.strategy": "shard_map"}) == directory()
    assert directory(seed="1") != directory()


def test_rotation_sources_have_one_spelling():
    config = configs.load("cub", {"rotation.sources": "Unseen, pascal+unseen"})
    assert validate_config(config).rotation.sources == "pascal+unseen"


def test_released_recipe_follows_the_backbone_family_except_in_explicit_fields():
    config = load_config("cub:released", {"optimizer.rotation_head.rate": "1e-3"})
    for family, expected in {"vit": (32, 1e-5, 1e-3), "resnet": (64, 1e-4, 1e-2)}.items():
        resolved = apply_family_defaults(config, family)
        rates = resolved.optimizer
        assert (
            resolved.train.batch_size,
            rates.backbone.rate,
            rates.attribute_head.rate,
        ) == expected
        assert rates.rotation_head.rate == 1e-3


def check_config_dict(config):
    validated = validate_config(config)
    backbone = create_backbone(validated)
    check_new_run(validated, backbone)
    check_config(validated, backbone)


@pytest.mark.parametrize(
    ("spec", "field", "text", "requirement"),
    [
        ("custom_fewshot", "train.steps", "5", "a recipe that trains"),
        ("custom_fewshot", "seed", "1", "training or random weights"),
        ("custom_fewshot", "head.epochs", "5", "head.kind=baseline++"),
        ("custom_fewshot", "network.kernel_size", "5", "a Conv or AttnConv backbone"),
        ("cub_fewshot", "loss.ways", "3", "an episodic loss"),
        ("cub_fewshot", "network.heads", "2", "network.similarity=matmul"),
        ("cub_fewshot", "kernels.dense", "xla", "a backbone with dense"),
        ("cub:frozen", "train.epochs", "3", "a head that is trained with the backbone"),
        ("cub:frozen", "optimizer.backbone.rate", "1", "a recipe that trains"),
        ("cub", "head.ridge", "0.1", "head.kind=gaussian"),
        ("cub", "features.patches", "true", "a head that is fitted to features"),
        ("cub", "optimizer.decay_factor", "0.5", "optimizer.decay_epoch other than None"),
    ],
)
def test_new_run_refuses_an_ignored_field(spec, field, text, requirement):
    with pytest.raises(UserError, match=re.escape(f"it needs {requirement}.")):
        check_config_dict(configs.load(spec, {field: text}))
    config = configs.load(spec)
    config.update_from_flattened_dict({field: configs.load(spec, {field: text})[field]})
    with pytest.raises(UserError, match=f"{field}=.* would have no effect"):
        check_config_dict(copy.deepcopy(config))


def test_shipped_values_and_stored_runs_may_have_ignored_fields(tmp_path):
    for name, path in list_shipped().items():
        for spec in (name, f"{path}:frozen"):
            check_config_dict(configs.load(spec))
    check_config_dict(configs.load("custom_fewshot:paper", {"train.epochs": "0"}))
    config = UserData(tmp_path, images=1).config("custom_fewshot", train__steps=5)
    with pytest.raises(UserError, match="no effect"):
        train(config, tmp_path / "run")
    exempt = dataclasses.replace(config.provenance, exempt={"train.steps"})
    expected = train(config.model_copy(update={"provenance": exempt}), tmp_path / "run")
    assert train(config, tmp_path / "run") == expected


def test_config_reference_is_current():
    assert (ROOT / "docs" / "config-reference.md").read_text() == format_reference()
