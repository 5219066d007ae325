"""Prints docs/config-reference.md from the schema."""

from collections.abc import Iterator

from ieam_jax.config import recipes
from ieam_jax.config.fields import FieldSpec, Role
from ieam_jax.config.schema import Config

_INTRODUCTION = """\
# Config reference

`python -m ieam_jax.config.reference` writes this page from the schema. [Configs](configs.md)
explains how to set fields.

A default is that of `paper`, followed by the recipes that differ. A new run refuses a field whose
"needs" it does not meet. An existing run accepts another value only for a field with a role:
*length* extends or shortens it, *execution* computes the same result in another way, and a *path*
may move if its content stays the same. `evaluate` accepts the fields marked *evaluate*.
"""


def format_reference() -> str:
    tasks = list(recipes.SCHEMAS)
    rows = {task: dict(_format_rows(task)) for task in tasks}
    common = {name: row for name, row in rows[tasks[0]].items() if rows[tasks[1]].get(name) == row}
    sections = {"Both tasks": common} | {
        task.replace("_", "-").capitalize(): {
            x: y for x, y in rows[task].items() if x not in common
        }
        for task in tasks
    }
    header = "| field | default | range | role | needs | meaning |\n" + "| --- " * 6 + "|\n"
    tables = (f"\n## {title}\n\n{header}{''.join(x.values())}" for title, x in sections.items())
    return _INTRODUCTION + "".join(tables)


def _format_rows(task: str) -> Iterator[tuple[str, str]]:
    schema: type[Config] = recipes.get_schema(task)
    for name, spec in schema.get_fields().items():
        if name in ("task", "recipe"):
            continue
        roles = [spec.usage.role.value] * (spec.usage.role is not Role.RESULT)
        cells = (
            f"`{name}`",
            _format_defaults(task, spec),
            spec.describe_range() + ", or None" * spec.is_optional,
            ", ".join(roles + ["evaluate"] * (task in spec.usage.evaluable_in)),
            ", ".join(map(str, dict.fromkeys(spec.usage.requires))),
            spec.info.description or "",
        )
        yield name, f"| {' | '.join(cells)} |\n"


def _format_defaults(task: str, spec: FieldSpec) -> str:
    texts = {}
    for recipe in recipes.RECIPES[task]:
        value = recipes.get_defaults(task, recipe).get(spec.name, "")
        texts[recipe] = "" if value == "" else f"`{value}`"
        if spec.name in recipes.get_family_defaults(recipe):
            by_family = recipes.RELEASED_BY_FAMILY[spec.name].items()
            texts[recipe] = ", ".join(f"`{x}` ({family})" for family, x in by_family)
    others = [f"{recipe}: {text}" for recipe, text in texts.items() if text != texts["paper"]]
    return "; ".join([texts["paper"], *others])


if __name__ == "__main__":
    print(format_reference(), end="")
