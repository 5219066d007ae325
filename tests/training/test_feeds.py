import grain
import numpy as np
import pytest

from ieam_jax.runtime import memory
from ieam_jax.training import feeds
from tests.helpers import read_metrics, relative_error, train


@pytest.mark.parametrize(
    ("start", "stop", "counts"),
    [(0, 10, [3, 2, 3, 2]), (4, 12, [1, 3, 2, 2]), (5, 6, [1]), (7, 7, [])],
)
def test_dispatches_take_every_step_once_and_stop_where_epochs_end(
    monkeypatch, start, stop, counts
):
    monkeypatch.setattr(feeds, "STEPS_PER_DISPATCH", 3)
    selections = grain.MapDataset.range(100).batch(2)
    dispatches = list(feeds.Resident(None, selections).list_dispatches(start, stop, 5))
    assert [count for count, _ in dispatches] == counts
    taken = [row for count, (rows, _) in dispatches for row in rows.T[:count].ravel()]
    assert taken == list(range(2 * start, 2 * stop))


@pytest.mark.slow
def test_resumed_run_on_resident_images_equals_a_streamed_one(toy, tmp_path, monkeypatch, capsys):
    expected = train(toy.few_shot(), tmp_path / "streamed")
    monkeypatch.setattr(memory, "get_dataset_budget_bytes", lambda: 2**30)
    monkeypatch.setattr(feeds, "STEPS_PER_DISPATCH", 2)
    train(toy.few_shot(train__steps=4), tmp_path / "resident")
    actual = train(toy.few_shot(), tmp_path / "resident")
    assert "Keeping the base images" in capsys.readouterr().err
    assert actual["chosen"] == expected["chosen"]
    curves = [
        np.array([(x["step"], x.get("loss", x["accuracy"])) for x in read_metrics(tmp_path / name)])
        for name in ("resident", "streamed")
    ]
    assert relative_error(*curves) < 1e-5
