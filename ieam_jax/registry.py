"""Components by name: tasks, backbones, heads, losses and data sets."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import cast

from ieam_jax.errors import UserError


class Registry[T]:
    """Maps names to components, which register themselves when their modules are imported.

    Only `sources` are ever imported here. No name in a config or a stored file leads to an import.

    Args:
        kind: what messages call a component.
        sources: the modules that hold the built-in components. A package stands for all of its
            modules, so that a new component is one new file.
    """

    def __init__(self, kind: str, *sources: str) -> None:
        self.kind, self._sources = kind, sources
        self._components: dict[str, T] = {}
        self._names: list[tuple[str, object]] = []

    def register[C](self, name: str) -> Callable[[C], C]:
        """A decorator. A config file may run twice, so users may replace their own components."""

        def add(component: C) -> C:
            if not _is_built_in(component) and _is_built_in(self.get_all().get(name)):
                raise UserError(f"The {self.kind} {name!r} is built in. Register another name.")
            self._components[name] = cast(T, component)
            self._names.append((name, component))
            return component

        return add

    def get(self, name: str) -> T:
        for module in self._list_modules():  # One at a time, since imports delay the start.
            if name in self._components:
                break
            importlib.import_module(module)
        if name not in self._components:
            raise UserError(
                f"There is no {self.kind} {name!r}, only {', '.join(sorted(self._components))}. "
                "If a config file of yours registers it, give that file as --config."
            )
        return self._components[name]

    def get_name(self, component: T) -> str:
        """Also of a component that has been replaced since."""
        return next(x for x, y in self._names if y is component)

    def get_all(self) -> dict[str, T]:
        for module in self._list_modules():
            importlib.import_module(module)
        return dict(self._components)

    def _list_modules(self) -> Iterator[str]:
        for source in self._sources:
            yield source
            paths = getattr(importlib.import_module(source), "__path__", ())
            yield from (module.name for module in pkgutil.iter_modules(paths, f"{source}."))


def _is_built_in(component: object) -> bool:
    return getattr(component, "__module__", "").startswith("ieam_jax.")
