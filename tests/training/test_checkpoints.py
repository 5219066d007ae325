import dataclasses
import resource

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ieam_jax.errors import UserError
from ieam_jax.runtime import devices
from ieam_jax.tasks.classifier import load_classifier
from ieam_jax.training import checkpoints
from ieam_jax.training.step import TrainState
from tests.helpers import ROOT, assert_same


def create_state(step, size=5000):
    weights = np.random.default_rng(step).normal(size=size).astype(np.float32)
    state = TrainState(jnp.int32(step), {"w": weights}, {}, {}, jnp.zeros(2, jnp.uint32))
    return jax.device_put(state, devices.get_shardings())


def save_steps(directory, *steps):
    manager = checkpoints.Checkpoints(directory)
    for step in steps:
        manager.save(step, create_state(step))
    manager.close()


def restore_state(directory):
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), create_state(0)
    )
    return checkpoints.Checkpoints(directory).restore(shapes)


def save_model(directory, weights):
    classifier = load_classifier(ROOT / "tests/stored/format_1/few_shot/model")
    dataclasses.replace(classifier, variables={"params": {"w": weights}}).save(directory)


def flip_a_bit(files):
    largest = max(files, key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)


DAMAGE = {
    "a bit": flip_a_bit,
    "emptied": lambda files: [path.write_bytes(b"") for path in files],
    "halved": lambda files: [x.write_bytes(x.read_bytes()[: x.stat().st_size // 2]) for x in files],
    "removed": lambda files: [path.unlink() for path in files],
}


def damage(directory, damage_kind):
    DAMAGE[damage_kind]([path for path in directory.rglob("*") if path.is_file()])


@pytest.mark.parametrize("damage_kind", DAMAGE)
def test_damaged_checkpoint_falls_back_to_the_previous_one(tmp_path, capsys, damage_kind):
    save_steps(tmp_path, 1, 2)
    damage(tmp_path / "2", damage_kind)
    assert_same(restore_state(tmp_path), create_state(1))
    assert "Checkpoint 2 is damaged" in capsys.readouterr().err
    save_steps(tmp_path, 2)
    assert_same(restore_state(tmp_path), create_state(2))


def test_nothing_is_deleted_if_no_checkpoint_is_intact(tmp_path):
    save_steps(tmp_path, 1)
    damage(tmp_path / "1", "a bit")
    with pytest.raises(UserError, match=r"No checkpoint in .* is intact"):
        restore_state(tmp_path)
    assert checkpoints.get_latest_step(tmp_path) == 1


def test_only_the_newest_are_kept_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").touch()
    save_steps(tmp_path, *range(1, 6))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["4", "5", "notes.txt"]


def test_weights_that_are_not_finite_are_never_saved(tmp_path):
    save_steps(tmp_path, 1)
    broken = create_state(2).replace(params={"w": create_state(2).params["w"].at[7].set(jnp.nan)})
    with pytest.raises(UserError, match="not finite"):
        checkpoints.Checkpoints(tmp_path).save(2, broken)
    assert_same(restore_state(tmp_path), create_state(1))


def test_full_disk_is_named_and_loses_nothing(tmp_path):
    save_steps(tmp_path / "stage", 1, 2)
    save_model(tmp_path / "model", np.ones(2))
    (tmp_path / "model" / "notes.txt").touch()
    manager, large = checkpoints.Checkpoints(tmp_path / "stage"), create_state(3, 2**20)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(UserError, match="Could not write a checkpoint"):
            manager.save(3, large)
            manager.wait()
        with pytest.raises(UserError, match=r"Could not write .*weights"):
            save_model(tmp_path / "model", large.params["w"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(restore_state(tmp_path / "stage"), create_state(2))
    assert load_classifier(tmp_path / "model").variables["params"]["w"].tolist() == [1, 1]
    save_model(tmp_path / "model", np.ones(3))
    assert len(list((tmp_path / "model").iterdir())) == 3
