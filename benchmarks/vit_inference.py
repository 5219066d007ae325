"""Times a backbone's features of uint8 images beside timm, with random weights and no data.

With --latency, each step sends one image from the host and waits for its features to return.

example: uv run --group peers python -m benchmarks.vit_inference --batch-size 256
"""

import functools

import numpy as np

from benchmarks import harness, workloads
from benchmarks.contender import Workload

PEERS = {
    "cpu": ["fp32-eager-8", "bf16-eager", "bf16-eager-8", "bf16-compiled-8"],
    "cuda": ["bf16-eager", "bf16-graphed"],
}


def generate_images(count: int, size: int) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(count, size, size, 3), dtype=np.uint8)


def build_ours(image_count: int, latency: bool, overrides: dict[str, str]) -> Workload:
    import jax

    from ieam_jax.inference.batched import Inference, pad_batch
    from ieam_jax.runtime import devices
    from ieam_jax.weights.initial import create_backbone

    backbone = create_backbone(workloads.load_config("cub", overrides))
    images = generate_images(image_count, backbone.image_size)
    init = functools.partial(backbone.network.init, train=False)
    variables = jax.jit(init, out_shardings=devices.get_shardings())(jax.random.key(0), images[:1])
    inference = Inference(backbone.compute_features, backbone, backbone.get_preprocessor("stretch"))
    variables = inference.put_on_devices(variables)
    size = inference.choose_batch_size(image_count)
    batches = [pad_batch(images[n : n + size], size)[1] for n in range(0, image_count, size)]

    def step() -> object:
        if latency:
            return list(inference.compute_outputs(variables, [pad_batch(images, size)]))
        return [inference.apply(variables, batch) for batch in batches]

    flop_count = image_count * backbone.cost.flops
    return workloads.wrap_jax_step(step, backbone.network.dtype, flop_count, batch_size=size)


def build_peer(image_count: int, latency: bool, overrides: dict[str, str], setup: str) -> Workload:
    import torch

    from benchmarks import timm_peer

    config, device = workloads.load_config("cub", overrides), workloads.get_torch_device()
    precision, mode, *micro_batch = setup.split("-")
    model = timm_peer.create(config.model.backbone, config.model.image_size, np.zeros((1, 1)))
    model.eval()
    if precision == "bf16":  # With no gradients to take, the weights can be cast once.
        model.to(torch.bfloat16)
    workloads.prepare_torch_model(model, mode)
    host_images = torch.from_numpy(generate_images(image_count, config.model.image_size))
    batches = host_images.to(device).split(int(micro_batch[0]) if micro_batch else image_count)

    @torch.inference_mode()
    def step() -> object:
        if latency:
            return model(host_images.to(device))[0].cpu()
        for batch in batches:
            model(batch)

    return workloads.wrap_torch_step(step, "timm")


def define_benchmark(argv: list[str] | None = None) -> harness.Benchmark:
    grammar = "(fp32|bf16)-(eager|compiled|graphed)[-MICRO_BATCH]"
    parser = harness.create_parser(__doc__, PEERS, grammar)
    harness.add_variant_flags(parser)
    parser.add_argument("--backbone", default="vit_small_patch16_224")
    parser.add_argument("--batch-size", type=int, default=64, help="the images in a step")
    parser.add_argument("--image-size", default="224")
    parser.add_argument("--latency", action="store_true", help="time one image, synchronously")
    args = parser.parse_args(argv)
    image_count = 1 if args.latency else args.batch_size
    overrides = {"model.backbone": args.backbone, "model.image_size": args.image_size}
    overrides |= dict(args.set)
    ours = functools.partial(build_ours, image_count, args.latency)
    peer = functools.partial(build_peer, image_count, args.latency, overrides)
    return harness.Benchmark(harness.list_variants(ours, overrides, args), peer, args, image_count)


if __name__ == "__main__":
    harness.run_benchmark(define_benchmark())
