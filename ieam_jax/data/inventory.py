"""Which files of a user's directory or archive are images, and which are skipped."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from ieam_jax.data import image_formats, sources
from ieam_jax.errors import format_truncated_list
from ieam_jax.utils.console import logger

# Operating systems and tools create these, so they are not reported.
_METADATA_NAMES = {
    *sources.SYSTEM_DIRECTORIES,
    *(".DS_Store", ".git", ".ipynb_checkpoints", "Thumbs.db", "desktop.ini"),
}


@dataclasses.dataclass
class Inventory:
    """Paths are relative to `source`, and are collected while `iterate_images` runs.

    Attributes:
        other_files: the files without an image extension.
        hidden: the hidden files and directories.
        links: the links in a tar archive.
    """

    source: Path
    reader_version: int = 2
    directories: list[str] = dataclasses.field(default_factory=list)
    other_files: list[str] = dataclasses.field(default_factory=list)
    hidden: set[str] = dataclasses.field(default_factory=set)
    links: list[str] = dataclasses.field(default_factory=list)

    def iterate_images(self) -> Iterator[str]:
        root = self.source if self.source.is_dir() else ""
        for path, is_directory, open_file in sources.iterate_members(self.source):
            parts = path.parts[len(PurePosixPath(root).parts) :]
            name = str(PurePosixPath(*parts))
            if any(part in _METADATA_NAMES or part.startswith("._") for part in parts):
                continue
            if hidden_levels := [n for n, part in enumerate(parts) if sources.is_hidden(part)]:
                self.hidden.add("/".join(parts[: hidden_levels[0] + 1]))
            elif is_directory:
                self.directories.append(name)
            elif self.reader_version == 1 and sources.has_hidden_tail(path):
                self.hidden.add(name)  # The name of `source` itself starts with a dot.
            elif not open_file:
                self.links.append(name)
            elif image_formats.has_image_extension(name, self.reader_version):
                yield name
            else:
                self.other_files.append(name)

    def report_skipped_files(self) -> None:
        report_skipped(self.source, "file(s) without an image extension", self.other_files)
        report_skipped(self.source, "hidden file(s) or directories", sorted(self.hidden))
        report_skipped(self.source, "archived link(s)", self.links)


def report_skipped(source: Path, description: str, names: Sequence[str]) -> None:
    if names:
        listed = format_truncated_list(names, 20)
        logger.warning(f"Skipping {len(names):,} {description} in {source}: {listed}.")
