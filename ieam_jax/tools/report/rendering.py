"""The templates' environment. It escapes all text."""

import math
from pathlib import Path

import jinja2

from ieam_jax.utils import files


def write_page(path: Path, template_name: str, **variables: object) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {
        "class_name": lambda name: name.replace("_", " "),
        "count_of": format_count,
        "percent": format_percent,
        "probability": format_probability,
    }
    files.write_text(path, environment.get_template(template_name).render(variables))


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_percent(percent: float) -> str:
    """Only an exact 100 is shown as 100%, so that no mistake is rounded away."""
    return f"{percent if math.isclose(percent, 100) else min(percent, 99):.0f}%"


def format_probability(probability: float) -> str:
    return "over 99%" if probability > 0.99 else f"{probability:.0%}"
