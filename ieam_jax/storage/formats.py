"""The versioned JSON files. Each is read here, and migrated to its current format."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ieam_jax.errors import UserError
from ieam_jax.storage import migrations
from ieam_jax.utils import files

type Content = dict[str, Any]


class FileFormat:
    """Format 1 is the first release's. Migration n converts format n to n + 1."""

    def __init__(self, *steps: Callable[[Content], Content]) -> None:
        self._steps, self.version = steps, 1 + len(steps)

    def read(self, path: Path) -> Content:
        content = files.read_json(path)
        if not isinstance(content, dict) or not isinstance(version := content.get("format"), int):
            raise UserError(f"{path} was not written by ieam-jax. Use another directory.")
        if version > self.version:
            raise UserError(
                f"{path} has format {version}, and this release reads up to {self.version}. "
                "Upgrade ieam-jax."
            )
        for migrate in self._steps[version - 1 :]:
            content = migrate(content)
        return content | {"format": self.version}

    def write(self, path: Path, content: Mapping[str, object]) -> Content:
        """Returns what it wrote."""
        versioned = {"format": self.version, **content}
        files.write_json(path, versioned)
        return versioned


RUN_CONFIG = FileFormat(migrations.migrate_run_config_1)
MODEL = FileFormat(
    migrations.migrate_model_1, migrations.migrate_model_2, migrations.migrate_model_3
)
RESULTS = FileFormat()
KERNEL_CHOICES = FileFormat()
PORTED_WEIGHTS = FileFormat()
RECORD_INDEX = FileFormat()
EXPORT = FileFormat()
