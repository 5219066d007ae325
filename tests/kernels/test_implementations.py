"""Every implementation of every operation against its reference, in values and gradients."""

import pkgutil

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from ieam_jax import kernels
from ieam_jax.config.schema import Kernels
from ieam_jax.kernels import autotuning
from ieam_jax.kernels.operation import REFERENCE, Call, get_operation
from ieam_jax.runtime import targets
from ieam_jax.runtime.targets import Target
from tests.helpers import relative_error

F32, BF16 = jnp.float32, jnp.bfloat16

pytestmark = pytest.mark.optimized


def create_call(operation, dtype, *shapes, **options):
    """`shapes` are tuples, lists of tuples or None. Parameters are fp32."""
    operation = get_operation(operation)
    arguments = tuple(
        jax.tree.map(
            lambda shape, index=index: jax.ShapeDtypeStruct(
                shape, dtype if index < operation.activation_count else F32
            ),
            argument,
            is_leaf=lambda x: isinstance(x, tuple),
        )
        for index, argument in enumerate(shapes)
    )
    if operation.name not in ("normalization", "pooling"):
        options["precision"] = lax.Precision.HIGHEST if dtype == F32 else None
    return Call(operation, arguments, options)


def create_sasa_call(shape, *, dtype=F32, size=3, parts=3, heads=None, pooled=True, features=64):
    parameters = [(shape[-1], features)] * parts, [(size, features // 2)] * 2
    signs = (features,) if pooled else None
    return create_call("local_attention", dtype, shape, *parameters, signs, heads=heads)


def create_mlp_call(dtype, rows, width, hidden, fp8=False):
    layers = [(width, hidden), (hidden,)], [(hidden, width), (width,)]
    return create_call("mlp", dtype, (rows, width), *layers, fp8=fp8)


QUICK_CALLS = [
    create_call("attention", F32, (2, 5, 3, 8), (2, 7, 3, 8), (2, 7, 3, 8)),
    create_call("attention", BF16, (2, 1, 2, 64), (2, 9, 2, 64), (2, 9, 2, 64)),
    create_call("convolution", F32, (2, 7, 4, 2), (3, 3, 2, 8), (8,), (8,), stride=1),
    create_call("convolution", BF16, (2, 7, 6, 4), (3, 3, 4, 8), None, None, stride=2),
    create_call("dense", F32, (9, 6), (6, 5), (5,), fp8=False),
    create_call("dense", BF16, (9, 6), (6, 5), (5,), fp8=False),
    create_call("dense", BF16, (48, 32), (32, 16), (16,), fp8=True),
    create_sasa_call((3, 5, 3, 3), features=8),
    create_sasa_call((2, 3, 4, 5), heads=2, features=8, pooled=False),
    create_mlp_call(F32, 9, 6, 8),
    create_mlp_call(BF16, 9, 6, 8),
    create_call("normalization", F32, (9, 16), (16,), (16,)),
    create_call("normalization", BF16, (9, 128), (128,), (128,)),
    create_call("pooling", F32, (2, 5, 6, 4), (4,), window=2, stride=2, padding=0),
    create_call("pooling", BF16, (2, 7, 6, 4), None, window=3, stride=2, padding=1),
]
SLOW_CALLS = [
    create_call("attention", BF16, *[(3, 197, 2, 64)] * 3),
    create_call("convolution", F32, (2, 5, 5, 8), (5, 5, 8, 4), (4,), None, stride=1),
    create_call("convolution", F32, (2, 5, 5, 8), (1, 1, 8, 4), None, None, stride=2),
    create_sasa_call((3, 5, 3, 3)),
    create_sasa_call((4, 34, 31, 3)),
    create_sasa_call((4, 13, 22, 64)),
    create_sasa_call((2, 5, 5, 64), pooled=False),
    create_sasa_call((2, 6, 6, 3), dtype=BF16, pooled=False, features=128),
    create_sasa_call((2, 6, 7, 8), parts=4),
    create_sasa_call((2, 6, 2, 8), size=5),
    create_sasa_call((1, 2, 3, 2), size=1),
    create_sasa_call((2, 4, 6, 3), size=5, heads=2, features=8),
    create_mlp_call(BF16, 200, 256, 256),
    create_mlp_call(BF16, 64, 32, 64, fp8=True),
    create_call("normalization", BF16, (801, 128), (128,), (128,)),
]


def list_cases(calls, list_names, *marks):
    return [
        pytest.param(call, name, marks=marks, id=f"{name}-{call}".replace(" ", ""))
        for call in calls
        for name in list_names(call)
        if name != REFERENCE
    ]


def list_cpu_names(call):
    return [x for x in call.operation.implementations if call.is_supported(x, Target("cpu"))]


def list_gpu_names(call):
    return call.list_candidates(Target("cuda", compute_capability=targets.HOPPER))


def compare_with_reference(call, name, target):
    arguments = call.generate_arguments()
    functions = [call.bind(x, target) for x in (name, REFERENCE)]
    shapes = jax.eval_shape(functions[1], *arguments)
    cotangents = autotuning.generate_like(shapes, seed=2)
    actual, expected = (
        jax.jit(autotuning.with_gradients(function))(cotangents, *arguments)
        for function in functions
    )
    tolerance = 2e-5 if call.shapes[0].dtype == F32 else 2e-2
    tolerance = 0.1 if call.options.get("fp8") else tolerance  # Rounding to e5m2 amplifies bf16's.
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert x.dtype == y.dtype
        assert relative_error(x, y) < tolerance if y.any() else jnp.abs(x).max() < 1e-5


@pytest.mark.parametrize(
    ("call", "name"),
    list_cases(QUICK_CALLS, list_cpu_names)
    + list_cases(SLOW_CALLS, list_cpu_names, pytest.mark.slow),
)
def test_implementation_equals_the_reference(call, name):
    """A CPU interprets the Pallas kernels."""
    compare_with_reference(call, name, targets.get_target())


@pytest.mark.slow
def test_gpu_launch_of_the_sasa_kernels_in_the_interpreter():
    """A GPU's programs address whole arrays, where those above get blocks as on a TPU."""
    target = Target("cuda", compute_capability=targets.HOPPER)
    compare_with_reference(create_sasa_call((4, 3, 2, 1)), "pallas", target)


@pytest.mark.gpu
@pytest.mark.parametrize(("call", "name"), list_cases(QUICK_CALLS + SLOW_CALLS, list_gpu_names))
def test_implementation_equals_the_reference_on_a_gpu(call, name):
    target = targets.get_target()
    if not call.is_supported(name, target):
        pytest.skip(f"{name} does not support {target.kind}")
    compare_with_reference(call, name, target)


def test_every_operation_has_cases_and_a_config_field():
    packages = [x.name for x in pkgutil.iter_modules(kernels.__path__) if x.ispkg]
    assert packages == sorted({call.operation.name for call in QUICK_CALLS})
    assert packages == sorted(Kernels.model_fields)


@pytest.mark.parametrize("operation", Kernels.model_fields)
def test_every_implementation_has_a_case(operation):
    calls = [x for x in QUICK_CALLS + SLOW_CALLS if x.operation.name == operation]
    covered = {name for call in calls for name in list_cpu_names(call) + list_gpu_names(call)}
    assert covered == set(get_operation(operation).implementations)
