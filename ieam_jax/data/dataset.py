"""A data set: prepared images, joined to their labels and splits."""

import functools
from collections.abc import Sequence

from ieam_jax.data.records import NamedRecords, RecordSource
from ieam_jax.data.splits import Splits
from ieam_jax.utils import files


class Dataset[S: Splits](NamedRecords):
    """Images are addressed by their index in `splits.images`.

    Attributes:
        official: whether the images and the splits are the published ones.
        is_user_data: whether the splits only serve to measure a model for the user's own classes.
        unmeasured: why there are no test images, if there are none.
    """

    def __init__(
        self,
        name: str,
        records: RecordSource,
        splits: S,
        attribute_names: Sequence[str] = (),
        *,
        official: bool = False,
        is_user_data: bool = False,
        unmeasured: str | None = None,
    ) -> None:
        super().__init__(records, splits.images)
        self.name, self.splits = name, splits
        self.attribute_names = list(attribute_names)
        self.official, self.is_user_data, self.unmeasured = official, is_user_data, unmeasured

    @property
    def is_refitted(self) -> bool:
        """Whether a final model learns from `splits.final_train`, after another has been tested."""
        return self.is_user_data and not self.unmeasured

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        """Digests of the content, by the config field that locates it."""
        digests = [self.records.digests[name] for name in self.splits.images]
        fingerprints = {
            "data.source": files.digest_json(digests),
            "data.splits": self.splits.compute_fingerprint(),
        }
        if self.is_user_data and self.attribute_names:
            return {"data.attributes": files.digest_json(self.attribute_names)} | fingerprints
        return fingerprints

    def describe(self) -> dict[str, object]:
        return {
            "name": self.name,
            "fingerprint": files.digest_json(self.fingerprints),
            "official": self.official,
            "counts": self.splits.get_counts(),
        }
