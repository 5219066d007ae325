"""Which of a checkpoint's tensors are the backbone's, whatever modules wrapped it."""

import re
from collections.abc import Collection
from pathlib import Path

from ieam_jax.errors import UserError, format_truncated_list

# torch.compile, activation checkpointing and FSDP insert these at any depth.
_WRAPPER = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def map_tensor_names(
    path: Path, stored_names: Collection[str], marker_names: Collection[str]
) -> dict[str, str]:
    """Maps timm's name to the stored name, for each tensor under the backbone's prefix.

    The prefix is whatever precedes one of `marker_names`.
    """
    unwrapped = {_WRAPPER.sub("", name): name for name in stored_names}
    if duplicates := sorted(set(stored_names) - set(unwrapped.values())):
        raise UserError(
            f"{path} holds tensors both with and without a wrapper's name: "
            f"{format_truncated_list(duplicates, 3)}. Save the state_dict of only one model."
        )
    prefixes = sorted(
        name.removesuffix(marker)
        for name in unwrapped
        for marker in marker_names
        if f".{name}".endswith(f".{marker}")
    )
    if len(prefixes) > 1:
        raise UserError(
            f"{path} holds {len(prefixes)} backbones, with the prefixes "
            f"{format_truncated_list([repr(x) for x in prefixes])}. "
            "Save the state_dict of only one."
        )
    prefix = prefixes[0] if prefixes else ""
    return {
        x.removeprefix(prefix): stored for x, stored in unwrapped.items() if x.startswith(prefix)
    }
