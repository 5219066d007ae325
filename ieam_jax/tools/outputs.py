"""Which existing files a command may replace."""

from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ieam_jax.config.fields import Role
from ieam_jax.errors import UserError
from ieam_jax.runs.directory import RunDirectory
from ieam_jax.utils import files

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Figures carry this in their metadata.
SIGNATURE = "Drawn by ieam-jax"
_MAX_FIGURE_BYTES = 2**27


def check_output_file(
    path: Path,
    is_own_output: Callable[[Path], bool],
    *,
    extensions: Collection[str] = (),
    inputs: Iterable[Path] = (),
    force: bool = False,
) -> None:
    """Refuses a `path` that cannot be written, or whose content would be lost.

    Args:
        path: the file that the command is about to write.
        is_own_output: recognizes the command's earlier output by its content.
        extensions: those that `path` may have. By default, any.
        inputs: files that are never replaced. Nor is an attribute table.
        force: whether any other file may be replaced.
    """
    if extensions and path.suffix.lower() not in extensions:
        raise UserError(f"--output must end in one of {', '.join(extensions)}, unlike {path}.")
    if path.is_dir():
        raise UserError(f"--output must be a file, and {path} is a directory.")
    if not path.is_file() or not path.stat().st_size:
        return
    if any(x.exists() and path.samefile(x) for x in inputs):
        raise UserError(f"--output would overwrite the input {path}. Give another name.")
    if is_own_output(path):
        return
    if _is_attribute_table(path):
        raise UserError(f"--output would overwrite the attribute table {path}. Give another name.")
    if not force:
        raise UserError(
            f"{path} exists, and is not this command's earlier output. Give another --output, or "
            "--force to replace it."
        )


def list_run_inputs(workdirs: Iterable[str | Path]) -> Iterator[Path]:
    """The paths that the runs were trained from, and the runs' own files."""
    for directory in map(RunDirectory, workdirs):
        yield from directory.list_entries()
        if directory.config.is_file():
            config = directory.read_config()[0]
            values = config.flatten()
            fields = *config.list_fields(Role.PATH), "model.backbone"
            yield from (Path(values[name]) for name in fields if values[name])


def is_own_figure(path: Path) -> bool:
    return SIGNATURE.encode() in files.read_prefix(path, _MAX_FIGURE_BYTES)


def save_figure(figure: "Figure", path: Path, dpi: int) -> None:
    extension = path.suffix.lower()[1:]
    signed: Any = {"metadata": {"Creator": SIGNATURE}}
    if extension == "jpg":
        signed = {"pil_kwargs": {"comment": SIGNATURE}}
    with files.atomic_file(path) as partial:
        figure.savefig(partial, format=extension, dpi=dpi, **signed)


def _is_attribute_table(path: Path) -> bool:
    from ieam_jax.data import attributes

    return attributes.is_table(path)
