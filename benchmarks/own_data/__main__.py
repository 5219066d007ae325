"""Compares what a run says about a user's data with what fresh images show.

example: uv run python -m benchmarks.own_data --cub data/cub --xlsa data/xlsa17 \\
    --cifar-fs data/cifar100 --omniglot data/omniglot --unrelated data/voc/JPEGImages
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.own_data import draws, few_shot, metrics, pools, timing, zero_shot
from benchmarks.own_data.adaptation import measure_adaptation

Results = Iterator[tuple[str, metrics.Row]]

_FEW_SHOT_DATASETS = ("cub", "cifar_fs", "omniglot")
_AUDIT_COUNT = 10


def run_few_shot(locations: pools.Locations, part: str, draw_count: int) -> Results:
    unrelated, all_rows = pools.load_unrelated_pool(locations, part, "center_crop"), []
    for seed, name in enumerate(_FEW_SHOT_DATASETS):
        pool, rng = pools.load_few_shot_pool(locations, name, part), np.random.default_rng(seed)
        for kind in draws.KINDS:
            rows = []
            for _ in range(-(-draw_count // (len(_FEW_SHOT_DATASETS) * len(draws.KINDS)))):
                draw = draws.draw_few_shot(pool, kind, rng)
                model = few_shot.fit_model(pool, draw)
                row = few_shot.measure_draw(model, pool, draw, unrelated)
                rows.append(row | measure_adaptation(model.predict, pool, draw, unrelated, rng))
            all_rows += rows
            yield f"few-shot, {name}, {kind}", metrics.average_rows(rows)
        rows = [few_shot.measure_audit(pool, rng) for _ in range(_AUDIT_COUNT)]
        yield f"audit, {name}", metrics.average_rows(rows)
    yield "few-shot", metrics.average_rows(all_rows)


def run_zero_shot(locations: pools.Locations, part: str, draw_count: int) -> Results:
    unrelated, all_rows = pools.load_unrelated_pool(locations, part, "stretch"), []
    pool, rng = pools.load_zero_shot_pool(locations, part), np.random.default_rng(0)
    for kind in draws.KINDS[:2]:
        rows = []
        for _ in range(-(-draw_count // 2)):
            draw = draws.draw_zero_shot(pool, kind, rng)
            model = zero_shot.fit_model(pool, draw)
            row = zero_shot.measure_draw(model, pool, draw, unrelated)
            rows.append(row | measure_adaptation(model.predict, pool, draw, unrelated, rng))
        all_rows += rows
        yield f"zero-shot, {kind}", metrics.average_rows(rows)
    yield "zero-shot", metrics.average_rows(all_rows)


def run_timing() -> Results:
    timing.time_steps(100, 5)  # Imports and validates the configs.
    for image_count, class_count in (1_000, 20), (100_000, 100):
        yield f"seconds, {image_count:,} features", timing.time_steps(image_count, class_count)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="benchmarks.own_data",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    names = "few_shot", "zero_shot", "timing"
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--part", choices=pools.PARTS, default="report")
    parser.add_argument("--draws", type=int, default=180, help="for each task")
    for name in "cub", "xlsa", "cifar-fs", "omniglot":
        parser.add_argument(f"--{name}", type=Path, metavar="DIRECTORY")
    parser.add_argument("--unrelated", type=Path, nargs="+", metavar="DIRECTORY")
    args = parser.parse_args()
    paths = args.cub, args.xlsa, args.cifar_fs, args.omniglot, args.unrelated
    if set(args.only) != {"timing"} and not all(paths):
        parser.error("give --cub, --xlsa, --cifar-fs, --omniglot and --unrelated")
    arguments = pools.Locations(*paths), args.part, args.draws
    all_results = run_few_shot(*arguments), run_zero_shot(*arguments), run_timing()
    for name, results in zip(names, all_results, strict=True):
        for title, row in results if name in args.only else ():
            print(json.dumps({"name": title} | row), flush=True)


if __name__ == "__main__":
    main()
