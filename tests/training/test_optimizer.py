import jax
import numpy as np
import optax
import pytest

from ieam_jax.training import optimizer
from tests.helpers import load_config


def test_released_recipe_is_adam_with_l2_in_the_gradient_and_a_drop_after_epoch_10():
    config = load_config("cub:released")
    adam = optimizer.create_optimizer(config, steps_per_epoch=2)
    settings = {
        "backbone": (1e-5, 1e-4),
        "attribute_head": (1e-3, 1e-5),
        "rotation_head": (1e-3, 1e-5),
    }
    params = {name: {"w": np.float32([2, -3])} for name in settings}
    state, moments = adam.init(params), dict.fromkeys(settings, (0, 0))
    rng, update = np.random.default_rng(0), jax.jit(adam.update)
    for step in range(1, 24):
        gradient = rng.normal(0, 1e-4, 2).astype(np.float32)
        updates, state = update({name: {"w": gradient} for name in settings}, state, params)
        for name, (rate, l2) in settings.items():
            total = gradient + l2 * np.asarray(params[name]["w"], np.float64)
            mean, square = moments[name]
            mean, square = moments[name] = (
                0.9 * mean + 0.1 * total,
                0.999 * square + 0.001 * total**2,
            )
            direction = mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
            expected = -rate * (0.1 if step > 20 else 1) * direction
            np.testing.assert_allclose(updates[name]["w"], expected, rtol=1e-3)
        params = optax.apply_updates(params, updates)


def list_rates(step_count, **fields):
    config = load_config("cub", {f"optimizer.{name}": x for name, x in fields.items()})
    return np.array(
        optimizer.create_schedule(config, 2.0, steps_per_epoch=2)(np.arange(step_count))
    )


def test_schedules_by_hand():
    cosine = list_rates(9, schedule="cosine", warmup_steps=2, horizon_epochs=3)
    expected = [1, 2, *(0.02 + 0.99 * (1 + np.cos(np.pi * np.arange(5) / 4))), 0.02, 0.02]
    np.testing.assert_allclose(cosine, expected, rtol=1e-5)
    steps = list_rates(6, schedule="step", decay_epoch=1)
    np.testing.assert_allclose(steps, [2, 2, 0.2, 0.2, 0.02, 0.02], rtol=1e-5)


def take_steps(params, gradient, count, **fields):
    fields = {f"optimizer.{name}": x for name, x in fields.items()}
    adam = optimizer.create_optimizer(
        load_config("cub", fields | {"optimizer.backbone.rate": 0.1}), 1
    )
    params = {"backbone": params}
    state, gradients = adam.init(params), jax.tree.map(lambda x: 0 * x + gradient, params)
    for _ in range(count):
        updates, state = jax.jit(adam.update)(gradients, state, params)
        params = optax.apply_updates(params, updates)
    return jax.tree.map(lambda x: float(x.ravel()[0]), params["backbone"])


def test_adamw_decays_only_matrices_and_sgd_has_nesterovs_momentum():
    params = {"kernel": np.ones((1, 1)), "bias": np.ones(1), "positions": np.ones((1, 1, 1))}
    actual = take_steps(params, 3.0, 1, kind="adamw", weight_decay=0.5)
    assert actual == pytest.approx({"kernel": 0.85, "bias": 0.9, "positions": 0.9}, abs=1e-5)
    value, velocity = 1.0, 0.0
    for _ in range(2):
        gradient = 3 + 0.5 * value
        velocity = 0.9 * velocity + gradient
        value -= 0.1 * (gradient + 0.9 * velocity)
    assert take_steps(params, 3.0, 2, kind="sgd", weight_decay=0.5)["bias"] == pytest.approx(value)


def test_rates_decay_toward_the_input():
    names = "final_norm", "block_1", "block_0", "patches"
    actual = take_steps(dict.fromkeys(names, np.zeros(1)), -1.0, 1, layer_decay=0.5)
    assert [actual[x] for x in names] == pytest.approx([0.1, 0.05, 0.025, 0.0125], rel=1e-4)
