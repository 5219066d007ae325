"""How many images go through a network at once, and the memory that this leaves."""

from ieam_jax.config.schema import Config
from ieam_jax.errors import UserError
from ieam_jax.runtime import devices, memory, targets
from ieam_jax.weights.backbone import Backbone, Cost

# On a CPU, the activations of about this many tokens stay in cache.
_CPU_CACHE_TOKEN_COUNT = 1100
# Per parameter: itself, two moments, the sum of gradients and a micro-batch's, and a copy to use.
_STATE_BYTES = 6 * 4


def choose_micro_batch_size(
    per_device: int, token_count: int, requested: int | None, max_batch_size: int | None = None
) -> int:
    """How many of a device's `per_device` images go through the network at once."""
    sizes = [size for size in range(1, per_device + 1) if per_device % size == 0]
    if requested is not None:
        if requested not in sizes:
            raise UserError(
                f"train.micro_batch is {requested}, and must divide the {per_device} images "
                f"that each device gets. Use one of {', '.join(map(str, sizes))}."
            )
        return requested
    if max_batch_size is None:
        max_batch_size = _CPU_CACHE_TOKEN_COUNT // token_count if targets.is_cpu() else per_device
    return max(size for size in sizes if size == 1 or size <= max_batch_size)


def get_micro_batch_size(
    config: Config, backbone: Backbone, episode_size: int | None = None
) -> int:
    """The images that a device takes at once, of a batch or of an episode."""
    per_device = (episode_size or config.train.batch_size) // devices.get_device_count()
    if not (backbone.has_batch_norm or episode_size):
        cost, requested = backbone.cost, config.train.micro_batch
        free_bytes = get_free_bytes(config, cost)
        max_size = None if free_bytes is None else int(free_bytes / cost.training_bytes)
        return choose_micro_batch_size(per_device, cost.token_count, requested, max_size)
    if config.train.micro_batch is not None:
        raise UserError(
            "train.micro_batch would change the result: batch norm and episodes need their whole "
            "batch at once. Leave it out."
        )
    return per_device


def get_free_bytes(config: Config, cost: Cost) -> float | None:
    """An accelerator's memory beside the train state, or None for a CPU or an unknown cost."""
    if not (cost.training_bytes and (memory_bytes := targets.get_memory_bytes())):
        return None
    shard_count = devices.get_device_count() if config.train.strategy == "fsdp" else 1
    return 0.9 * memory_bytes - cost.parameter_count * ((_STATE_BYTES - 4) / shard_count + 4)


def get_table_budget_bytes(config: Config, backbone: Backbone, micro_batch: int) -> float:
    """The memory per device for training examples: at most a quarter, and none that a step uses."""
    if targets.is_cpu():
        return memory.get_host_memory_bytes() / 4 / devices.get_device_count(local=True)
    budget_bytes = memory.get_dataset_budget_bytes() / len(targets.get_devices(local=True))
    if (free_bytes := get_free_bytes(config, backbone.cost)) is not None:
        return min(budget_bytes, free_bytes - micro_batch * backbone.cost.training_bytes)
    return budget_bytes
