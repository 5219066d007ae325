"""Size limits of an attribute table."""

from pathlib import Path

from ieam_jax.errors import UserError

MAX_CLASSES = 20_000
MAX_ATTRIBUTES = 8_192
MAX_CELLS = 25_000_000
MAX_MIB = 512


def check_byte_count(path: Path, byte_count: int) -> None:
    if byte_count > MAX_MIB * 2**20:
        raise UserError(f"{path} is larger than {MAX_MIB} MiB, the limit for an attribute table.")


def check_shape(path: Path, row_count: int, column_count: int, *, margin: int = 1) -> None:
    """`margin` scales the limits per axis, for input whose classes are not yet identified."""
    if (
        row_count > margin * MAX_CLASSES
        or column_count > margin * MAX_ATTRIBUTES
        or row_count * column_count > MAX_CELLS
    ):
        raise UserError(
            f"{path} is too large. The limits are {MAX_CLASSES:,} classes, {MAX_ATTRIBUTES:,} "
            f"attributes and {MAX_CELLS:,} cells."
        )
