"""A registered component's settings, from a config's `options`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pydantic

from ieam_jax.errors import UserError

_FLAX_FIELDS = ("parent", "name")


def apply_options[T](
    cls: type[T], section: str, options: Mapping[str, object], **values: object
) -> T:
    """Constructs the dataclass `cls` from `values` and `options`, which are checked against it."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    types: dict[str, Any] = {
        field.name: Any if isinstance(field.type, str) else field.type
        for field in fields
        if field.name not in (*_FLAX_FIELDS, *values)
    }
    for name, value in options.items():
        if name not in types:
            raise UserError(
                f"There is no {section}.options.{name}. The options here are: "
                f"{', '.join(types) or 'none'}."
            )
        try:
            values[name] = pydantic.TypeAdapter(types[name]).validate_python(value)
        except pydantic.ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise UserError(f"{section}.options.{name} is {value!r}. {cause}.") from None
    return cls(**values)
