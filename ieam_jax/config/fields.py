"""How the schema declares a field: its default, range, role, requirements and description."""

import dataclasses
import enum
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import pydantic
from pydantic.fields import FieldInfo

from ieam_jax.config.requirements import Requirement

_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_TYPE_NAMES = {
    bool: "True or False",
    int: "an integer",
    float: "a finite number",
    str: "text",
    tuple: "positive integers with commas between them",
    dict: "keyword arguments",
}


class Role(enum.Enum):
    """What a changed value means for an existing run."""

    RESULT = "result"  # It is another run.
    LENGTH = "length"  # The run is extended or shortened.
    EXECUTION = "execution"  # The same result is computed in another way.
    PATH = "path"  # An input has moved. Its fingerprint is compared instead.


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )


@dataclasses.dataclass(frozen=True)
class Usage:
    """`evaluable_in` names the tasks whose finished runs can be tested with another value."""

    role: Role
    requires: tuple[Requirement, ...]
    evaluable_in: tuple[str, ...]


def setting(
    default: object,
    description: str,
    *,
    role: Role = Role.RESULT,
    requires: Sequence[Requirement] = (),
    evaluable_in: tuple[str, ...] = (),
    **bounds: Any,
) -> Any:
    """Declares a field or a section. Its range is its annotation, within pydantic's `bounds`.

    A run uses the field only if it meets all of `requires`, and those of the enclosing sections.
    """
    info = pydantic.Field(default, description=description, **bounds)
    info.metadata.append(Usage(role, tuple(requires), evaluable_in))
    return info


@dataclasses.dataclass(frozen=True)
class FieldSpec:
    """A leaf of the schema, under its dotted name."""

    name: str
    info: FieldInfo
    usage: Usage

    @property
    def is_optional(self) -> bool:
        return type(None) in typing.get_args(self.info.annotation)

    @property
    def choices(self) -> tuple[object, ...]:
        is_literal = typing.get_origin(self.info.annotation) is Literal
        return typing.get_args(self.info.annotation) if is_literal else ()

    @property
    def value_type(self) -> type:
        annotation: Any = self.info.annotation
        if self.choices:
            return type(self.choices[0])
        if typing.get_origin(annotation) in (typing.Union, types.UnionType):
            annotation = typing.get_args(annotation)[0]
        return typing.get_origin(annotation) or annotation

    def describe_range(self) -> str:
        if self.choices:
            return f"one of {', '.join(map(str, self.choices))}"
        bounds = [
            f"{text} {getattr(bound, name):,}"
            for name, text in _BOUNDS.items()
            for bound in self.info.metadata
            if hasattr(bound, name)
        ]
        return ", ".join(filter(None, [_TYPE_NAMES[self.value_type], " and ".join(bounds)]))


def iterate_fields(
    section: type[Section], prefix: str = "", inherited: Usage | None = None
) -> Iterator[FieldSpec]:
    for name, info in section.model_fields.items():
        if info.exclude:
            continue
        usage = next((x for x in info.metadata if isinstance(x, Usage)), Usage(Role.RESULT, (), ()))
        if inherited:
            usage = Usage(
                usage.role,
                inherited.requires + usage.requires,
                inherited.evaluable_in + usage.evaluable_in,
            )
        if isinstance(info.annotation, type) and issubclass(info.annotation, Section):
            yield from iterate_fields(info.annotation, f"{prefix}{name}.", usage)
        else:
            yield FieldSpec(prefix + name, info, usage)


def flatten(values: Any, prefix: str = "") -> dict[str, Any]:
    """Nested mappings as {"train.epochs": 50, ...}, sorted within each section."""
    flat = {}
    for name, value in sorted(values.items()):
        if hasattr(value, "items"):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def unflatten(values: Mapping[str, object]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for field, value in values.items():
        *sections, name = field.split(".")
        parent = nested
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[name] = value
    return nested
