"""Times `predict --class-names` beside `transformers`, each from a cold start.

example: uv run --group peers python -m benchmarks.class_names classes.txt photos/
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_MAX_REPEATED_IMAGES = 100  # Beyond that, the caches save a negligible part of the time.


def run_peer(names: list[str], texts: list[str], paths: list[Path], model_name: str) -> None:
    """Prints the same CSV columns, from the same prompts."""
    import torch
    import transformers
    from PIL import Image

    model = transformers.AutoModel.from_pretrained(model_name, use_kernels=False)
    processor = transformers.AutoProcessor.from_pretrained(model_name)
    normalize, writer = torch.nn.functional.normalize, csv.writer(sys.stdout)
    writer.writerow(["path", "label"])
    with torch.inference_mode():
        tokens = processor(text=texts, padding="max_length", return_tensors="pt")
        units = normalize(model.get_text_features(**tokens).pooler_output)
        targets = normalize(units.reshape(len(names), -1, units.shape[1]).mean(1))
        for start in range(0, len(paths), 16):
            batch = paths[start : start + 16]
            images = [Image.open(path).convert("RGB") for path in batch]
            features = model.get_image_features(**processor(images=images, return_tensors="pt"))
            indices = (features.pooler_output @ targets.T).argmax(1).tolist()
            writer.writerows(zip(batch, (names[index] for index in indices), strict=True))


def time_command(arguments: list[object], cache: str, stdin: str = "") -> tuple[float, list[str]]:
    """The seconds, and the labels."""
    start, environment = time.perf_counter(), os.environ | {"IEAM_JAX_CACHE": cache}
    command = [sys.executable, "-m", *map(str, arguments)]
    output = subprocess.check_output(command, input=stdin, env=environment, text=True)
    return time.perf_counter() - start, [x["label"] for x in csv.DictReader(output.splitlines())]


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.class_names", description=__doc__)
    parser.add_argument("class_names", type=Path)
    parser.add_argument("images", type=Path, help="a file, or a directory with one per class")
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    paths = sorted(args.images.glob("*/*")) or [args.images]
    if args.peer:
        names, texts, model_name = json.load(sys.stdin)
        return run_peer(names, texts, paths, model_name)
    from ieam_jax.data.class_names import read_class_names
    from ieam_jax.names.classifier import DEFAULT_MODEL
    from ieam_jax.names.prompts import DEFAULT_PROMPTS, list_texts

    classes = read_class_names(args.class_names)
    job = json.dumps([list(classes), list_texts(classes, DEFAULT_PROMPTS), DEFAULT_MODEL])
    own = ["ieam_jax.main", "predict", "--class-names", args.class_names, *paths]
    peer = ["benchmarks.class_names", args.class_names, args.images, "--peer"]
    with tempfile.TemporaryDirectory() as cache:
        results = {
            "transformers": time_command(peer, cache, job),
            "ieam-jax, empty caches": time_command(own, cache),
        }
        if len(paths) <= _MAX_REPEATED_IMAGES:
            results["ieam-jax, again"] = time_command(own, cache)
    for name, (seconds, labels) in results.items():
        same = sum(x == y for x, y in zip(labels, results["transformers"][1], strict=True))
        correct = sum(x == path.parent.name for x, path in zip(labels, paths, strict=True))
        print(f"{name}: {seconds:.1f} s, {same} as the peer's, {correct} of {len(paths)} correct")


if __name__ == "__main__":
    main()
