"""What right, meaningless and wrong names do to a few-shot model, on xlsa17's CUB test images.

It shares the features that `cub:frozen` and `cub:named` cache.

example: uv run python -m benchmarks.joint cub xlsa17
"""

import argparse
import collections
import dataclasses
from pathlib import Path

import numpy as np

from ieam_jax.data import xlsa
from ieam_jax.data.image_sources import ImageList
from ieam_jax.data.preprocessing import Preprocessor
from ieam_jax.fewshot.classifier import ExampleClassifier
from ieam_jax.fewshot.heads import Whitened
from ieam_jax.names.classifier import NameClassifier, TextSettings
from ieam_jax.names.examples import Examples
from ieam_jax.names.joint import join_classifiers
from ieam_jax.runs.encoding import Encoder

_DRAWS = ((5, 1, 60), (5, 5, 30), (20, 1, 20), (20, 5, 6), (200, 1, 5), (200, 5, 1))
_CODE_COUNT = 30


@dataclasses.dataclass(frozen=True)
class Pool:
    """Classes are in CUB's order, in which related species are adjacent."""

    features: np.ndarray
    embeddings: np.ndarray
    members: list[np.ndarray]
    names: NameClassifier
    codes: np.ndarray


def load_pool(cub: Path, splits_path: Path) -> Pool:
    splits = xlsa.read_splits(splits_path, "CUB", "images")
    images = ImageList([cub / "CUB_200_2011/images" / splits.images[x] for x in splits.test])
    class_names = sorted(splits.class_names)
    names, codes = (
        NameClassifier.create(dict.fromkeys(x, ""), TextSettings())
        for x in (class_names, [f"class_{index:02}" for index in range(_CODE_COUNT)])
    )
    labels = np.array(splits.class_names)[splits.labels[splits.test]]
    return Pool(
        Encoder.from_spec("cub:frozen", {}).encode(images),
        names.embed_images(images, np.arange(len(images)), Preprocessor("stretch", 448)),
        [np.flatnonzero(labels == name) for name in class_names],
        names,
        codes.targets,
    )


def measure_draw(pool: Pool, ways: int, shots: int, rng: np.random.Generator) -> dict[str, float]:
    """Balanced accuracies on the other images of some adjacent classes."""
    classes = rng.integers(len(pool.members) - ways + 1) + np.arange(ways)
    shuffled = [rng.permutation(pool.members[x]) for x in classes]
    sizes = np.array([min(shots, len(x) - 1) for x in shuffled])
    parts = [np.split(x, [size]) for x, size in zip(shuffled, sizes, strict=True)]
    support, queries = map(np.concatenate, zip(*parts, strict=True))
    labels = np.arange(ways).repeat(sizes)
    truths = np.arange(ways).repeat([len(x) for _, x in parts])
    class_names = [pool.names.candidate_names[x] for x in classes]
    arguments = pool.features[support], labels, class_names, None
    base, validation = ExampleClassifier.fit(pool.names.backbone, Whitened(), *arguments)
    held_out = validation.held_out if validation else None
    examples = Examples(class_names, labels, pool.embeddings[support], held_out)
    right = pool.names.targets[classes]
    variants = {
        "joint": right,
        "all wrong": np.roll(right, 1, axis=0),
        "half wrong": np.vstack([np.roll(right[: ways // 2], 1, axis=0), right[ways // 2 :]]),
        "codes": pool.codes[np.arange(ways) % _CODE_COUNT],
    }
    scores = {
        "examples": base.score_on_host(pool.features[queries]),
        "names": pool.embeddings[queries] @ right.T,
    }
    outputs = np.hstack([pool.features[queries], pool.embeddings[queries]])
    for name, targets in variants.items():
        descriptions = dict.fromkeys(class_names, "")
        names = dataclasses.replace(pool.names, targets=targets, descriptions=descriptions)
        scores[name] = join_classifiers(base, names, examples)[0].score_on_host(outputs)
    weights = 100 / ways / np.bincount(truths)[truths]
    return {name: weights @ (x.argmax(axis=1) == truths) for name, x in scores.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.joint", description=__doc__)
    parser.add_argument("cub", type=Path, help="it holds CUB_200_2011/")
    parser.add_argument("xlsa", type=Path)
    args = parser.parse_args()
    pool, rng = load_pool(args.cub, args.xlsa), np.random.default_rng(0)
    for ways, shots, count in _DRAWS:
        accuracies = collections.defaultdict(list)
        for _ in range(count):
            for name, value in measure_draw(pool, ways, shots, rng).items():
                accuracies[name].append(value)
        means = (f"{name} {np.mean(values):.1f}" for name, values in accuracies.items())
        print(f"{ways}-way {shots}-shot, {count} draws:", ", ".join(means), flush=True)


if __name__ == "__main__":
    main()
