"""What a directory layout or a manifest states about one image."""

from typing import NamedTuple


class LabelledImage(NamedTuple):
    """`name` is the image's relative path. `split` is a constant of `split_names`, if given."""

    name: str
    class_name: str
    split: str | None = None
