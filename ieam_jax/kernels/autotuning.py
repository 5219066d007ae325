"""Compiles an operation's candidates, checks them against the reference, and times them."""

import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ieam_jax.errors import get_first_line
from ieam_jax.runtime import memory, targets
from ieam_jax.runtime.targets import Target
from ieam_jax.utils.console import logger

if TYPE_CHECKING:
    from ieam_jax.kernels.operation import Call

# Relative errors of outputs and of gradients, with and without full fp32 precision. Rounding can
# change which element wins a pooling window, and that moves a whole gradient entry.
_FP32_TOLERANCES, _REDUCED_TOLERANCES = (1e-4, 1e-2), (3e-2, 0.15)
_TURN_SECONDS, _TURN_COUNT, _MAX_ITERATIONS = 0.01, 5, 200
# A candidate must beat an earlier one by this factor, so that timing noise changes no choice.
_MIN_SPEEDUP = 1.03


def with_gradients(function: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """Adds the arguments' gradients to the outputs. The cotangents come first in the arguments."""

    def run(cotangents: Any, *arguments: Any) -> tuple[Any, Any]:
        outputs, pull_back = jax.vjp(function, *arguments)
        return outputs, pull_back(cotangents)

    return run


def generate_like(shapes: Any, seed: int = 0) -> Any:
    """Standard normal arrays for a pytree of shapes."""
    leaves, structure = jax.tree.flatten(shapes)
    keys = jax.random.split(jax.random.key(seed), len(leaves))
    # bf16's own generator has only 128 distinct values.
    arrays = [
        jax.random.normal(key, x.shape).astype(x.dtype) for key, x in zip(keys, leaves, strict=True)
    ]
    return jax.tree.unflatten(structure, arrays)


@jax.jit
def measure_error(actual: Any, expected: Any) -> Array:
    """The largest relative error of the pytrees' arrays, or infinity if one is not finite.

    An array that is nearly zero is compared on the scale of the others.
    """

    def get_rms(x: Array) -> Array:
        return jnp.sqrt(jnp.mean(jnp.square(x.astype(jnp.float32))))

    differences = jax.tree.map(lambda x, y: x.astype(jnp.float32) - y, actual, expected)
    errors, scales = (
        jnp.array([0, *map(get_rms, jax.tree.leaves(x))]) for x in (differences, expected)
    )
    error = jnp.max(errors / jnp.maximum(scales, 1e-4 * scales.max() + 1e-30))
    return jnp.where(jnp.isfinite(errors).all(), error, jnp.inf)


def find_fastest(call: "Call", candidates: list[str], target: Target) -> str:
    """The fastest of the `candidates` that compile and agree with the reference, which is one."""
    arguments = call.generate_arguments()
    shapes = jax.eval_shape(call.bind("reference", target), *arguments)
    cotangents = generate_like(shapes, seed=2)
    is_exact = call.options.get("precision") in (None, lax.Precision.HIGHEST) and all(
        x.dtype == jnp.float32 for x in jax.tree.leaves(arguments)
    )
    tolerances = (
        _FP32_TOLERANCES if is_exact and not call.options.get("fp8") else _REDUCED_TOLERANCES
    )

    def compile_candidate(name: str) -> Callable[[int], Any]:
        function = call.bind(name, target)
        if target.is_training:
            return _compile_loop(with_gradients(function), (cotangents, *arguments))
        return _compile_loop(lambda *inputs: (function(*inputs), ()), arguments)

    with ThreadPoolExecutor(len(candidates)) as pool:
        loops = {name: pool.submit(compile_candidate, name) for name in candidates}
    try:
        expected, seconds = loops["reference"].result()(1), {}
    except Exception as error:
        if not memory.is_out_of_memory(error):
            raise
        portable = [name for name in candidates if name != "reference"][-1]
        logger.info(f"The reference of {call} does not fit in memory. Using {portable}, unchecked.")
        return portable
    for name, loop in loops.items():
        try:
            errors = list(map(measure_error, loop.result()(1), expected))
            if any(error > limit for error, limit in zip(errors, tolerances, strict=True)):
                raise ArithmeticError(
                    f"its outputs differ from the reference's by {errors[0]:.1e}, and its "
                    f"gradients by {errors[1]:.1e}"
                )
            seconds[name] = _measure_seconds(loop.result())
        except Exception as error:  # Compilers and drivers raise many types.
            logger.info(
                f"Skipping the {name} implementation of {call}: {get_first_line(error)[:300]}"
            )
    if not seconds:
        return "reference"
    fastest = next(
        name for name in seconds if seconds[name] <= _MIN_SPEEDUP * min(seconds.values())
    )
    timings = ", ".join(f"{name} {1e6 * value:,.0f} µs" for name, value in seconds.items())
    logger.info(f"Tuned {call.operation.name} for {call.shapes[0].shape}: {timings}.")
    return fastest


def _compile_loop(function: Callable[..., Any], inputs: tuple) -> Callable[[int], Any]:
    """Repeats `function` on the device, since dispatching a small one takes longer than it runs."""

    def repeat(count: Array, inputs: tuple) -> Any:
        def run_iteration(index: Array, _: Any) -> Any:
            return function(*lax.optimization_barrier((index, inputs))[1])  # Prevents hoisting.

        outputs = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *inputs))
        return lax.fori_loop(0, count, run_iteration, outputs)

    compiled = jax.jit(repeat).lower(1, inputs).compile()
    memory = compiled.memory_analysis()
    if memory and 0 < targets.get_memory_bytes() < 4 * memory.temp_size_in_bytes:
        raise MemoryError("it needs more than a quarter of the device's memory")
    return lambda count: jax.block_until_ready(compiled(count, inputs))


def _measure_seconds(loop: Callable[[int], Any]) -> float:
    def time_turn(count: int) -> float:
        start = time.perf_counter()
        loop(count)
        return (time.perf_counter() - start) / count

    count = min(math.ceil(_TURN_SECONDS / time_turn(2)), _MAX_ITERATIONS)
    return min(time_turn(count) for _ in range(_TURN_COUNT))
