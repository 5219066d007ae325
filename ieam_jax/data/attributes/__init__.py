"""Attribute tables and class embeddings: a row per class, and a column per attribute."""

from ieam_jax.data.attributes.blank import write_blank_table
from ieam_jax.data.attributes.limits import MAX_ATTRIBUTES, MAX_CELLS, MAX_CLASSES, MAX_MIB
from ieam_jax.data.attributes.reader import is_table, read_table
from ieam_jax.data.attributes.table import AttributeTable, check_distinct_rows

__all__ = [
    "MAX_ATTRIBUTES",
    "MAX_CELLS",
    "MAX_CLASSES",
    "MAX_MIB",
    "AttributeTable",
    "check_distinct_rows",
    "is_table",
    "read_table",
    "write_blank_table",
]
