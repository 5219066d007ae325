"""Which of timm's `model_args` a network can follow."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ieam_jax.errors import UserError, format_truncated_list

# These affect only the classifier, training, initialization or loading, in every family.
_IGNORED = re.compile(
    r"num_classes|(\w+_)?drop_rate|drop_(path|block)_rate|pretrained(_\w+)?|checkpoint_path"
    r"|cache_dir|device|dtype|scriptable|exportable|no_jit|out_indices"
)
_FIXED = {"in_chans": (3,), "features_only": (False,)}


def select_arguments(
    arguments: Mapping[str, Any] | None,
    *,
    implemented: Collection[str] = (),
    ignored: Collection[str],
    fixed: Mapping[str, tuple[Any, ...]],
) -> dict[str, Any]:
    """Returns the `implemented` arguments, and refuses any other that could change the features.

    Args:
        ignored: those that have no effect on the features.
        fixed: for each of these, the values that describe our network.
    """
    supported_values = {**_FIXED, **fixed}
    # As in `timm.create_model`, None selects the default.
    given = {name: value for name, value in (arguments or {}).items() if value is not None}
    unsupported = [
        f"{name}={value!r}"
        + (f" (expected {supported_values[name][0]!r})" if name in supported_values else "")
        for name, value in given.items()
        if not (name in implemented or name in ignored or _IGNORED.fullmatch(name))
        and value not in supported_values.get(name, ())
    ]
    if unsupported:
        raise UserError(
            f"The checkpoint's model_args are not supported: {format_truncated_list(unsupported)}."
        )
    return {name: value for name, value in given.items() if name in implemented}
