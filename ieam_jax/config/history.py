"""The defaults that have changed since the first release.

A run records the version of its defaults. When its command is given again, the fields that the
command does not set take that version's values, so the run continues as it began.
"""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any

FIRST_VERSION = 1


@dataclasses.dataclass(frozen=True)
class DefaultChange:
    """A changed default, or a new field whose default changes the behavior.

    Attributes:
        version: the first version with the new default.
        previous: the value before. For a new field, the one that gives the earlier behavior.
        scope: the values that identify the configs concerned, such as {"recipe": "frozen"}.
    """

    version: int
    field: str
    previous: object
    scope: Mapping[str, object] = dataclasses.field(default_factory=dict)


CHANGES = [  # Oldest first.
    DefaultChange(2, "data.reader_version", 1),
    DefaultChange(3, "data.split_version", 1),
    DefaultChange(3, "head.kind", "cosine", {"data.name": "custom", "head.kind": "whitened"}),
    DefaultChange(3, "head.prior_classes", 0.0, {"data.name": "custom"}),
    DefaultChange(4, "model.image_size", 336, {"recipe": "best"}),
    DefaultChange(4, "features.zoom", False, {"recipe": "best"}),
    *(
        DefaultChange(4, field, previous, {"recipe": "released"})
        for field, previous in {
            "data.replacement": False,
            "data.resize_filter": "bicubic",
            "rotation.all_angles": True,
            "optimizer.backbone.l2": 1e-4,
            "score.gamma": None,
        }.items()
    ),
]


def get_current_version() -> int:
    return CHANGES[-1].version


def revert_defaults(
    values: Mapping[str, Any], version: int, explicit: Container[str] = ()
) -> dict[str, Any]:
    """Flattened `values`, with the defaults of `version` in all but the `explicit` fields."""
    reverted = dict(values)
    for change in reversed(CHANGES):
        applies = change.field in values and change.scope.items() <= values.items()
        if applies and change.version > version and change.field not in explicit:
            reverted[change.field] = change.previous
    return reverted
