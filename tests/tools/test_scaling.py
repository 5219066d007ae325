import csv
import json
import math
import re

import pytest

from ieam_jax.tools.scaling import measure, study
from tests.helpers import load_config, read_stdout, run_command, start_python


def test_rows_and_the_projection_by_hand(tmp_path, monkeypatch):
    def point(config, count, steps):
        if count == 4:
            return {"status": measure.OUT_OF_MEMORY}
        per_device = config.train.batch_size // count
        sizes = dict.fromkeys(["memory_bytes", "state_bytes"], 2**30)
        sizes |= dict.fromkeys(["gathered_bytes", "gradient_bytes"], 1e9)
        timed = {"seconds": per_device / 64 + (count > 1) / 4, "matmul_flops": 2e12}
        flops = config.train.batch_size / 64 * 1e12
        return {"status": "ok", "micro_batch": per_device, "flops": flops, **sizes, **timed}

    monkeypatch.setattr(measure, "measure_point", point)
    rows = study.run_study(load_config("cub"), tmp_path, study.Plan([1, 2, 4, 8], link_gbs=2))
    actual = {(row["source"][:4], row["mode"], row["devices"]): row for row in rows}
    assert actual["simu", "strong", 2]["efficiency %"] == 66.7  # 0.75 s, where 0.5 would be ideal.
    assert actual["simu", "weak", 2]["images/s"] == 128 / 1.25
    assert actual["simu", "weak", 1]["of peak %"] == 50
    assert actual["simu", "weak", 4]["status"] == "out of memory"
    assert actual["simu", "weak", 8]["status"] == "ok"
    projected = actual["proj", "weak", 256]
    assert projected["images/s"] == pytest.approx(256 * 64 / (1 + 255 / 256), abs=0.01)
    assert ("proj", "strong", 8) in actual
    assert ("proj", "strong", 16) not in actual  # 64 images with rotation do not split further.
    assert (tmp_path / "scaling.png").stat().st_size > 0


_COMPILED = """
import json, jax, numpy as np
from jax.sharding import PartitionSpec
from ieam_jax.runtime import devices
from ieam_jax.runtime.parallel import compile_data_parallel
from ieam_jax.tools import synthetic
from tests.helpers import load_config
from ieam_jax.tools.scaling import measure
config, draws = load_config("demo", {"train.precision": "fp32"}), []
for count in 1, 2, 4, 8:
    with devices.limit_devices(count):
        examples, key = synthetic.create_learner(config).trainer.preprocess_fn, jax.random.key(0)
        draw = lambda _, batch: examples(batch, key, jax.lax.axis_index(devices.AXIS))
        rows = compile_data_parallel(draw, "pmap")((), synthetic.create_batch(config))
        images, *others = (np.asarray(rows[name]) for name in ("images", "labels", "quarter_turns"))
        draws.append(sorted(map(str, zip(map(bytes, images), *others))))
texts = {}
for strategy in "shard_map", "fsdp":
    config = load_config("demo", {"train.precision": "fp32", "train.strategy": strategy})
    learner = synthetic.create_learner(config)
    texts[strategy] = learner.step.lower(
        learner.get_state_shapes(), synthetic.create_batch(config)
    ).as_text()
size = sum(4 * x.size for x in jax.tree.leaves(learner.get_state_shapes().params))
point = {"gathered_bytes": measure.count_gathered_bytes(learner), "gradient_bytes": size}
print(json.dumps([all(x == draws[0] for x in draws), point, texts]))
"""


@pytest.fixture(scope="module")
def on_eight():
    return json.loads(read_stdout(start_python("-c", _COMPILED, devices=8)))


@pytest.mark.slow
def test_papers_batch_has_the_same_draws_on_1_2_4_and_8_devices(on_eight):
    assert on_eight[0]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["shard_map", "fsdp"])
def test_bytes_sent_are_those_of_the_programs_collectives(on_eight, strategy):
    _, point, texts = on_eight
    pattern = r'stablehlo\.(all_reduce|all_gather|reduce_scatter)".*?: \(([^)]*f32>)\) -> (\S+)'
    sent = 0
    for kind, *tensors in re.findall(pattern, texts[strategy], re.DOTALL):
        complete = max(math.prod(map(int, re.findall(r"(\d+)x", tensor))) for tensor in tensors)
        sent += 4 * complete * 7 / 8 * (2 if kind == "all_reduce" else 1)
    assert study.count_exchanged_bytes(point, strategy, 8, 1) == pytest.approx(sent, rel=0.02)


@pytest.mark.slow
def test_study_on_simulated_devices(tmp_path, capsys):
    flags = "--devices 1 2 3 --modes strong --strategies fsdp --steps 1 --config demo"
    assert run_command("scale", *flags.split(), "--output", tmp_path) == 0
    assert "| simulated CPU devices | strong |" in capsys.readouterr().out
    with (tmp_path / "scaling.csv").open() as file:
        one, two, three, *_ = csv.DictReader(file)
    assert float(one["images/s"]) > 0
    assert float(one["MiB sent per step"]) == 0 < float(two["MiB sent per step"])
    assert "Use 48 or 72" in three["status"]
