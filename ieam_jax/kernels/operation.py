"""Dispatch from an operation to one of its implementations, by the compile target."""

import contextlib
import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ieam_jax.errors import UserError
from ieam_jax.kernels import choices
from ieam_jax.kernels.autotuning import generate_like
from ieam_jax.runtime import targets
from ieam_jax.runtime.targets import Target

AUTO, REFERENCE = "auto", "reference"


@dataclasses.dataclass(frozen=True)
class Settings:
    """What a network asks of its operations.

    Attributes:
        implementations: (operation, implementation) pairs that replace the automatic choice.
        tf32: whether an accelerator may round the operands of fp32 matmuls to TF32.
    """

    implementations: tuple[tuple[str, str], ...] = ()
    tf32: bool = False


# JAX's caches of traced functions are keyed by this context.
_settings = jax.make_user_context(Settings())


def use_settings(settings: Settings | None) -> contextlib.AbstractContextManager:
    """Applies `settings` to the operations traced inside. None keeps the current ones."""
    return _settings(settings or _settings.value)


def autotune(*, training: bool) -> contextlib.AbstractContextManager:
    """Makes the operations traced inside use the fastest implementations on the local device.

    The package's own steps do this. Other code gets implementations that run on any device.
    """
    return targets.trace_for(dataclasses.replace(targets.get_target(), is_training=training))


def get_operation(name: str) -> "Operation":
    return importlib.import_module(f"ieam_jax.kernels.{name}").OPERATION


def check_implementation(operation: str, name: str) -> None:
    if name not in (names := [AUTO, *get_operation(operation).implementations]):
        raise UserError(f"kernels.{operation} must be one of {', '.join(names)}, not {name!r}.")


def get_precision(dtype: Any) -> lax.Precision | None:
    """The precision for matmuls of `dtype`. Accelerators would round fp32 operands by default."""
    if dtype != jnp.float32:
        return None
    return lax.Precision.HIGH if _settings.value.tf32 else lax.Precision.HIGHEST


@dataclasses.dataclass(frozen=True)
class Operation:
    """An operation's implementations, which are modules of the package `ieam_jax.kernels.NAME`.

    Attributes:
        preferences: for each platform, the candidates, with the likely fastest first. Other
            platforms take those under "default". The reference comes last unless it is listed.
        activation_count: how many leading arguments are activations. The others are parameters.
    """

    name: str
    preferences: Mapping[str, Sequence[str]]
    activation_count: int = 1

    @property
    def implementations(self) -> list[str]:
        return sorted({REFERENCE}.union(*self.preferences.values()))

    def __call__(self, *arguments: Any, implementation: str | None = None, **options: Any) -> Any:
        """`arguments` are pytrees of arrays, and `options` are hashable constants."""
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        call = Call(self, shapes, options)
        requested = implementation or dict(_settings.value.implementations).get(self.name, AUTO)

        def apply(target: Target, requested: str, *arguments: Any) -> Any:
            return call.bind(call.select(target, requested), target)(*arguments)

        if target := targets.get_traced_target():
            return apply(target, requested, *arguments)
        # The platform is known only when the caller lowers, so any of these may be compiled.
        branches = {x: functools.partial(apply, Target(x), AUTO) for x in ("cpu", "default")}
        if requested != AUTO:
            target = targets.get_target()
            branches[target.platform] = functools.partial(apply, target.detach(), requested)
        return lax.platform_dependent(*arguments, **branches)

    def import_implementation(self, name: str) -> ModuleType:
        check_implementation(self.name, name)
        return importlib.import_module(f"ieam_jax.kernels.{self.name}.{name}")


@dataclasses.dataclass(frozen=True)
class Call:
    """An operation with its arguments' shapes and its options."""

    operation: Operation
    shapes: tuple[Any, ...]
    options: dict[str, Any]

    def __str__(self) -> str:
        def format_argument(argument: Any) -> str:
            leaves = jax.tree.leaves(argument)
            return "+".join(f"{x.dtype}{list(x.shape)}".replace(" ", "") for x in leaves) or "None"

        options = [f"{name}={value}" for name, value in sorted(self.options.items())]
        return f"{self.operation.name}({', '.join([*map(format_argument, self.shapes), *options])})"

    def is_supported(self, name: str, target: Target) -> bool:
        check = getattr(self.operation.import_implementation(name), "is_supported", None)
        return check is None or check(target, *self.shapes, **self.options)

    def list_candidates(self, target: Target) -> list[str]:
        preferences = self.operation.preferences
        names = [*preferences.get(target.platform, preferences["default"]), REFERENCE]

        def is_candidate(name: str) -> bool:
            check = getattr(self.operation.import_implementation(name), "is_practical", None)
            return self.is_supported(name, target) and (check is None or check(*self.shapes))

        return list(filter(is_candidate, dict.fromkeys(names)))

    def select(self, target: Target, requested: str = AUTO) -> str:
        if requested == AUTO:
            candidates = self.list_candidates(target)
            return choices.choose(self, candidates, target) if target.is_attached else candidates[0]
        if not self.is_supported(requested, target):
            raise UserError(
                f"The implementation {requested!r} does not support {self} on "
                f"{target.kind or target.platform}. Use kernels.{self.operation.name}=auto."
            )
        if target.is_attached:
            choices.record(self, target, requested)
        return requested

    def bind(self, name: str, target: Target) -> Callable[..., Any]:
        """The implementation as a function of the arguments."""
        apply = self.operation.import_implementation(name).apply
        return _jit(
            f"{self.operation.name}_{name}", apply, target.detach(), tuple(self.options.items())
        )

    def generate_arguments(self) -> tuple[Any, ...]:
        """Random arguments, with the parameters scaled so that outputs have a variance near 1."""
        count = self.operation.activation_count
        activations, parameters = (
            generate_like(self.shapes[:count]),
            generate_like(self.shapes[count:], seed=1),
        )
        return *activations, *jax.tree.map(
            lambda x: x * math.prod(x.shape[:-1]) ** -0.5, parameters
        )


@functools.cache
def _jit(
    name: str, apply: Callable[..., Any], target: Target, options: tuple
) -> Callable[..., Any]:
    """Layers of one shape share a trace. Nested operations are not tuned: `target` is detached."""

    def run(*arguments: Any) -> Any:
        with targets.trace_for(target):
            return apply(*arguments, **dict(options))

    run.__name__ = name
    return jax.jit(run)
