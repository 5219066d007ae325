"""The usual names of the training, validation and test splits."""

import collections
import re
from collections.abc import Collection

TRAIN, VAL, TEST, UNLABELLED = "train", "val", "test", "unlabelled"

_SPLIT_NAME = re.compile(
    r"(?P<prefix>.+[-_. ])??"
    r"(?:(?P<train>train(?:ing|val)?)|(?P<val>val(?:id|idate|idation)?|dev)"
    r"|(?P<test>test(?:ing)?|eval(?:uation)?|holdout)"
    r"|(?P<unlabelled>pred(?:ict|iction)?|inference|unlabell?ed))"
    r"(?:[-_. ]?(?:set|data|dataset|images|imgs|split|\d+))*"
)


def parse_split_name(name: str) -> str | None:
    """The split that a name such as "Validation", "seg_train" or "test_set" stands for."""
    match = _SPLIT_NAME.fullmatch(name.lower())
    return match.lastgroup if match else None


def find_split_directories(names: Collection[str]) -> dict[str, str]:
    """The split of each of some sibling directories, if they are splits and not classes.

    That takes two splits with one prefix, since "train" and "steam_train" can be classes.
    """
    by_prefix = collections.defaultdict[str | None, dict[str, str]](dict)
    for name in sorted(names):
        if match := _SPLIT_NAME.fullmatch(name.lower()):
            by_prefix[match["prefix"]][name] = str(match.lastgroup)
    groups = (group for group in by_prefix.values() if len(set(group.values())) > 1)
    return {name: split for group in groups for name, split in group.items()}


def choose_test_split(splits: Collection[str | None]) -> str | None:
    """The split to measure on: the test split, else the validation split. One split has none."""
    return next((x for x in (TEST, VAL) if x in splits), None) if len(splits) > 1 else None
