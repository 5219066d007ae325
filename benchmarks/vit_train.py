"""Times the shipped zero-shot train step beside timm, with random weights and no data.

example: uv run --group peers python -m benchmarks.vit_train --backbone vit_small_patch16_224
"""

import functools

from benchmarks import harness, workloads
from benchmarks.contender import Workload
from ieam_jax.tools import synthetic

PEERS = {
    "cpu": ["fp32-eager", "fp32-eager-8", "bf16-eager", "bf16-eager-8", "bf16-compiled-16"],
    "cuda": ["fp32-eager", "bf16-eager", "bf16-compiled"],
}


def build_peer(overrides: dict[str, str], setup: str) -> Workload:
    import torch

    from benchmarks import timm_peer

    config = workloads.load_config("cub", overrides)
    precision, mode, *micro_batch = setup.removesuffix("+fast").split("-")
    embeddings, batch = synthetic.create_embeddings(), synthetic.create_batch(config)
    model = timm_peer.create(config.model.backbone, config.model.image_size, embeddings)
    if setup.endswith("+fast"):
        timm_peer.approximate(model.backbone, config.fast.frozen_blocks, config.fast.kept_patches)
    workloads.prepare_torch_model(model, mode)
    tensors = {
        name: torch.from_numpy(x).to(workloads.get_torch_device()) for name, x in batch.items()
    }
    adam = torch.optim.Adam(model.parameters(), config.optimizer.backbone.rate, fused=True)
    size = int(micro_batch[0]) if micro_batch else config.train.batch_size

    def step() -> None:
        adam.zero_grad()
        model.accumulate_gradients(tensors, micro_batch=size, bf16=precision == "bf16")
        adam.step()

    return workloads.wrap_torch_step(step, "timm")


def define_benchmark(argv: list[str] | None = None) -> harness.Benchmark:
    grammar = "(fp32|bf16)-(eager|compiled|graphed)[-MICRO_BATCH][+fast]"
    parser = harness.create_parser(__doc__, PEERS, grammar)
    harness.add_variant_flags(parser)
    parser.add_argument("--backbone", default="vit_small_patch16_224")
    parser.add_argument("--batch-size", default="64")
    parser.add_argument("--image-size", default="224")
    args = parser.parse_args(argv)
    overrides = {
        "model.backbone": args.backbone,
        "model.image_size": args.image_size,
        "train.batch_size": args.batch_size,
    } | dict(args.set)
    build_ours = functools.partial(workloads.build_train_step, "cub")
    ours = harness.list_variants(build_ours, overrides, args)
    peer = functools.partial(build_peer, overrides)
    return harness.Benchmark(ours, peer, args, int(overrides["train.batch_size"]))


if __name__ == "__main__":
    harness.run_benchmark(define_benchmark())
