"""Times the shipped few-shot train step beside PyTorch, with random weights and no data.

Ours includes the augmentation, which PyTorch leaves to its loader.

example: uv run --group peers python -m benchmarks.fewshot_train --kernel-size 5
"""

import functools

from benchmarks import harness, workloads
from benchmarks.contender import Workload
from ieam_jax.tools.synthetic import BASE_CLASSES

PEERS = {"cpu": ["eager", "compiled"], "cuda": ["eager", "compiled", "graphed"]}


def build_peer(overrides: dict[str, str], setup: str) -> Workload:
    import torch

    from benchmarks import fewshot_peer

    config, device = workloads.load_config("cub_fewshot", overrides), workloads.get_torch_device()
    size, batch = config.model.image_size, config.train.batch_size
    model = fewshot_peer.Network(
        config.model.backbone, size, BASE_CLASSES, config.network.kernel_size
    )
    workloads.prepare_torch_model(model, setup)
    adam = torch.optim.Adam(model.parameters(), config.optimizer.backbone.rate, fused=True)
    images = torch.randn(batch, 3, size, size, device=device)
    labels = torch.randint(BASE_CLASSES, (batch,), device=device)

    def step() -> None:
        adam.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=config.train.precision == "bf16"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        adam.step()

    return workloads.wrap_torch_step(step)


def define_benchmark(argv: list[str] | None = None) -> harness.Benchmark:
    parser = harness.create_parser(__doc__, PEERS, "eager, compiled or graphed")
    harness.add_variant_flags(parser)
    parser.add_argument("--backbone", default="attnconv6")
    parser.add_argument("--batch-size", default="16")
    parser.add_argument("--image-size", default="84")
    parser.add_argument("--kernel-size", default="3")
    parser.add_argument("--fused", action="store_true", help="use the Pallas kernels")
    parser.add_argument("--source-size", default="500", help="of the images to crop, at most 500")
    args = parser.parse_args(argv)
    overrides = {
        "augment.longest_side": args.source_size,
        "model.backbone": args.backbone,
        "model.image_size": args.image_size,
        "network.kernel_size": args.kernel_size,
        "network.fused": str(args.fused),
        "train.batch_size": args.batch_size,
    } | dict(args.set)
    build_ours = functools.partial(workloads.build_train_step, "cub_fewshot")
    ours = harness.list_variants(build_ours, overrides, args)
    peer = functools.partial(build_peer, overrides)
    return harness.Benchmark(ours, peer, args, int(overrides["train.batch_size"]))


if __name__ == "__main__":
    harness.run_benchmark(define_benchmark())
