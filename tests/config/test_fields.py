"""Every config field changes what a run computes. No observation holds a config value itself."""

import functools
import hashlib
import re

import jax
import numpy as np
import pytest

from ieam_jax.config.few_shot_schema import FewShotConfig
from ieam_jax.config.fields import Role
from ieam_jax.config.zero_shot_schema import ZeroShotConfig
from ieam_jax.fewshot import evaluation
from ieam_jax.inference.batched import Inference
from ieam_jax.runs.preparation import check_new_run, prepare_dataset
from ieam_jax.tasks.task import create_task
from ieam_jax.training import loop
from ieam_jax.weights.initial import create_backbone, prepare_weights
from tests.helpers import ToyCub

pytestmark = pytest.mark.slow

# By config and observation: a value to try, after any others that it depends on.
CASES = {
    ("paper", "step"): """
        model.image_size=24; model.backbone=vit_demo_patch4_16; model.head_bias=False
        optimizer.backbone.rate=0.5; optimizer.backbone.l2=0.5; optimizer.decay_epoch=1
        optimizer.decay_epoch=1 optimizer.decay_factor=0.5; optimizer.attribute_head.rate=0.5
        optimizer.attribute_head.l2=0.5; optimizer.rotation_head.rate=0.5
        optimizer.rotation_head.l2=0.5; train.batch_size=8; train.precision=bf16
        train.strategy=fsdp; train.micro_batch=4; train.remat=True; fast.on=True
        fast.on=True fast.frozen_blocks=0; fast.on=True fast.kept_patches=0.25
        fast.on=True fast.fp8=True; kernels.attention=reference; kernels.dense=reference
        kernels.mlp=reference; kernels.normalization=reference; data.flip=False
        optimizer.kind=sgd; optimizer.kind=sgd optimizer.momentum=0.5; optimizer.clip_norm=1
        optimizer.kind=adamw optimizer.weight_decay=0.1; optimizer.layer_decay=0.5
        optimizer.schedule=cosine; optimizer.warmup_steps=3; model.lora_rank=2
        optimizer.schedule=cosine optimizer.horizon_epochs=9; augment.crop_area=0.5
        optimizer.schedule=cosine optimizer.horizon_steps=2; rotation.all_angles=False
        loss.kind=cross_entropy; loss.weight=2; rotation.weight=2; rotation.sources=none
    """,
    ("paper", "init"): "seed=1; model.zero_attribute_head=False",
    ("paper", "batch"): """
        data.balanced=True; data.balanced=True data.replacement=True; data.resize_filter=bilinear
        model.attribute_scaling=unit_norm; select.holdout=0.5
    """,
    ("paper", "length"): "train.epochs=2; train.steps=1",
    ("paper", "validation"): "score.kind=softmax; score.gamma=0.3",
    ("frozen", "scores"): """
        head.sharpness=5; head.ridge=5; head.shrinkage=9; head.evenness=0.5; head.crowding=0.5
        features.blocks=2; features.patches=True; features.zoom=True; head.prior_classes=5
    """,
    ("few_shot", "step"): """
        augment.crop_area=0.5; augment.jitter=0.1; augment.flip=False; network.pooling=lp
        network.pooling=lp network.lp_power=3; network.dropout=0.1; network.dropout_at=blocks
        network.kernel_size=5; model.backbone=attnconv4 network.fused=True
        model.backbone=attnconv4 network.similarity=priority
        model.backbone=attnconv4 network.similarity=matmul network.heads=2
        model.backbone=attnconv4 kernels.local_attention=reference
        kernels.convolution=reference; kernels.pooling=reference; loss.kind=prototypical
        loss.kind=prototypical loss.ways=3; loss.kind=prototypical loss.shots=2
        loss.kind=prototypical loss.queries=2; optimizer.classifier.rate=0.5
        optimizer.classifier.l2=0.5; loss.class_count=9
    """,
    ("few_shot", "init"): """
        model.backbone=attnconv4 network.similarity=priority network.priority_init=kaiming
    """,
    ("few_shot", "batch"): "augment.longest_side=18",
    ("few_shot", "validation"): "select.shots=2; select.episodes=3; select.length=False",
    ("few_shot", "episodes"): """
        head.kind=logistic; head.kind=logistic head.logistic_l2=2; test.ways=3; test.shots=2
        head.kind=baseline++ head.epochs=2; head.kind=baseline++ head.smoothing=0.5
        test.queries=2; test.episodes=3; test.seed=1; head.transductive=True
        test.concentration=2
    """,
}
# Whole runs show these, in tests/runs, tests/names, test_loop.py and test_plugins.py.
TESTED_ELSEWHERE = {
    *("task", "recipe", "data.name", "data.class_depth", "data.reader_version", "model.pretrained"),
    *("data.split_version", "train.profile", "train.checkpoint_minutes"),
    *("names.from_labels", "names.model", "names.prompts", "features.source"),
    *("train.checkpoint_count", "data.test_name", "data.test_source"),
    *(f"{section}.options" for section in ("data", "model", "loss", "head")),
    *ZeroShotConfig.list_fields(Role.PATH),
}
PARAMETERS = [
    (*key, case.strip())
    for key, text in CASES.items()
    for case in re.split(r"[;\n]", text)
    if case.strip()
]


class FirstStage(Exception):
    pass


def create_experiment(config):
    weights = prepare_weights(config, create_backbone(config))
    return create_task(config).create_experiment(prepare_dataset(config), weights)


def get_first_stage(config, patch):
    def raise_stage(stage, *_):
        raise FirstStage(stage)

    patch.setattr(loop, "fit", raise_stage)
    with pytest.raises(FirstStage) as raised:
        create_experiment(config).fit(None)
    return raised.value.args[0]


def trace_episodes(patch):
    """Episodes are traced into the returned list, and not run."""
    traces, compile_episodes = [], evaluation._compile_episodes

    def create_tracer(*settings):
        def trace(*inputs):
            traces.append((compile_episodes(*settings).trace(*inputs).jaxpr, np.asarray(inputs[1])))
            return np.zeros(1)

        return trace

    patch.setattr(evaluation, "_compile_episodes", create_tracer)
    return traces


def observe(config, name, patch):
    traces, rng = trace_episodes(patch), np.random.default_rng(0)
    if name == "episodes":
        evaluation.evaluate_features(config, np.ones((50, 4)), np.arange(50) % 5)
        return traces
    if name == "scores":
        experiment = create_experiment(config)
        return experiment.fit(None)[0].classes.score(experiment._features)
    stage = get_first_stage(config, patch)
    if name == "length":
        return stage.steps
    if name == "init":
        return jax.make_jaxpr(stage.learner.init_state)()
    if name == "validation":
        patch.setattr(Inference, "_compute_rows", lambda *x: rng.normal(size=(len(x[-1]), 5)))
        metrics = stage.validate({"params": {"backbone": {}}}) if stage.validate else {}
        return [metrics.get("seen"), metrics.get("unseen"), metrics.get("ausuc"), traces]
    batch = stage.feed.list_dispatches(0, 1, 1)[0][1]
    if name == "batch":
        return jax.device_get(batch)
    return stage.learner.step.trace(stage.learner.get_state_shapes(), batch).jaxpr


@pytest.fixture(scope="module")
def digest_observation(tmp_path_factory):
    toy = ToyCub(tmp_path_factory.mktemp("fields"))

    @functools.cache
    def digest(kind, name, settings):
        fields = dict(
            setting.replace(".", "__", setting.partition("=")[0].count(".")).split("=")
            for setting in settings
        )
        config = toy.few_shot(**fields) if kind == "few_shot" else toy.config(kind, **fields)
        check_new_run(config, create_backbone(config))  # No field with an effect is refused.
        with pytest.MonkeyPatch.context() as patch, np.printoptions(threshold=10**9):
            text = re.sub(r"0x[0-9a-f]+", "", str(observe(config, name, patch)))
        return hashlib.sha256(text.encode()).hexdigest()

    return digest


def test_every_field_has_a_case():
    fields = {case.split()[-1].partition("=")[0] for *_, case in PARAMETERS}
    assert {*ZeroShotConfig.get_fields(), *FewShotConfig.get_fields()} == fields | TESTED_ELSEWHERE


@pytest.mark.parametrize("key", CASES, ids="-".join)
def test_observation_is_deterministic(digest_observation, key):
    assert digest_observation(*key, ()) == digest_observation.__wrapped__(*key, ())


@pytest.mark.parametrize(("kind", "name", "case"), PARAMETERS)
def test_field_changes_its_observation(digest_observation, kind, name, case):
    settings = tuple(case.split())
    assert digest_observation(kind, name, settings) != digest_observation(kind, name, settings[:-1])
