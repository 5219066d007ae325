"""The named benchmarks."""

from benchmarks import episodes, feeding, fewshot_train, harness, loop, vit_inference, vit_train

BENCHMARKS = {
    "vit_s_train": (vit_train, "--fast"),
    "vit_l_train": (vit_train, "--backbone=vit_large_patch16_224"),
    "resnet101_train": (vit_train, "--backbone=resnet101"),
    "vit_s_inference": (vit_inference, "--fast"),
    "vit_l_inference": (vit_inference, "--backbone=vit_large_patch16_224"),
    "latency": (vit_inference, "--latency"),
    "attnconv6_train": (fewshot_train, ""),
    "attnconv6_bf16_train": (fewshot_train, "--set train.precision=bf16"),
    "episodes": (episodes, "--peer-episodes=10"),
    "input_224": (feeding, ""),
    "input_84": (feeding, "--task=few_shot"),
    "input_first_epoch": (feeding, "--first-epoch"),
    "input_12_megapixels": (feeding, "--first-epoch --width=4000 --height=3000 --images=32"),
    "loop": (loop, "--set model.backbone=vit_tiny_patch16_224"),
    "attnconv6_loop": (loop, "--config=cub_fewshot"),
    "vit_l_first_epoch": (loop, "--first-epoch --peers"),
}


def define_benchmark(name: str, *flags: str) -> harness.Benchmark:
    """`flags` take precedence over the benchmark's own."""
    module, own_flags = BENCHMARKS[name]
    return module.define_benchmark([*own_flags.split(), *flags])
