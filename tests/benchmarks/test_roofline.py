"""The cost model, on cases that are worked out by hand in the comments."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl

from benchmarks.roofline import hlo, pallas_kernels, xla_kernels
from benchmarks.roofline.work import UNKNOWN_LOOPS, Kernel, Work

FP32, SPECIAL = "fp32_instructions", "special_function_instructions"


def format_computation(name, body):
    lines = "".join(f"  {line.strip()}\n" for line in body.strip().splitlines())
    return f"{'ENTRY ' * (name == 'main')}%{name} (x: f32[]) -> f32[] {{\n{lines}}}\n"


def list_kernels(pallas=(), **computations):
    text = "".join(format_computation(*item) for item in computations.items())
    return xla_kernels.list_kernels(hlo.parse_module(text), pallas)


def count_instruction(instruction, **shapes):
    parameters = "".join(f"%{name} = {shape} parameter(0)\n" for name, shape in shapes.items())
    (kernel,) = list_kernels(main=f"{parameters}ROOT %result = {instruction}")
    return kernel.work


def count_fusion(body):
    (kernel,) = list_kernels(
        fused=body, main="ROOT %f = f32[] fusion(), kind=kLoop, calls=%fused, metadata={}"
    )
    return kernel.work


@pytest.mark.parametrize(
    ("work", "microseconds"),
    [
        ({}, 1.5),
        ({"bytes": 28e6, "bf16_matmul_flops": 700e6}, 11.5),
        ({"bytes": 2.8e6, "bf16_matmul_flops": 1400e6, "fp32_matmul_flops": 55e6}, 4.5),
        ({"bytes": 2.8e6, FP32: 110e6, SPECIAL: 3e6}, 5.5),
        ({FP32: 27.5e6, SPECIAL: 27.5e6}, 9.5),
    ],
)
def test_time_is_the_launch_plus_the_slowest_resource(work, microseconds):
    assert Kernel("", "", "", Work(work)).seconds == pytest.approx(microseconds * 1e-6)


def test_fusion_counts_its_instructions_and_only_its_outer_traffic():
    work = count_fusion("""
        %x = bf16[100]{0} parameter(0)
        %y = f32[100]{0} parameter(1)
        %wide = f32[100]{0} convert(%x)
        %product = f32[100]{0} multiply(%wide, %y)
        %sum = f32[100]{0} add(%product, %y)
        %exp = f32[100]{0} exponential(%sum)
        %zero = f32[] constant(0)
        %total = f32[] reduce(%exp, %zero), dimensions={0}, to_apply=%add
        ROOT %both = (f32[100]{0}, f32[]) tuple(%exp, %total)
    """)
    # Per element: a conversion, one FMA, the exponential's scaling and the reduction's addition.
    assert work == {"bytes": 200 + 400 + 400 + 4, FP32: 400, SPECIAL: 100}


def test_product_with_two_uses_is_not_contracted():
    work = count_fusion("""
        %x = f32[10]{0} parameter(0)
        %product = f32[10]{0} multiply(%x, %x)
        %sum = f32[10]{0} add(%product, %x)
        ROOT %max = f32[10]{0} maximum(%sum, %product)
    """)
    assert work[FP32] == 30


def test_producer_runs_once_per_slice_and_its_input_is_read_once():
    work = count_fusion("""
        %x = f32[100]{0} parameter(0)
        %root = f32[100]{0} rsqrt(%x)
        %left = f32[90]{0} slice(%root), slice={[0:90]}
        %right = f32[90]{0} slice(%root), slice={[10:100]}
        ROOT %sum = f32[90]{0} add(%left, %right)
    """)
    assert work == pytest.approx({"bytes": 400 + 360, FP32: 90, SPECIAL: 180})


def test_gather_reads_only_its_rows():
    work = count_fusion("""
        %table = u8[1000,50]{1,0} parameter(0)
        %indices = s32[4,1]{1,0} parameter(1)
        %flat = u8[1000,5,10]{2,1,0} bitcast(%table)
        ROOT %rows = u8[4,5,10]{2,1,0} gather(%flat, %indices), slice_sizes={1,5,10}
    """)
    assert work == pytest.approx({"bytes": 200 + 16 + 200})


def test_update_in_place_touches_only_the_update():
    body = """
        %log = f32[1000]{0} parameter(0)
        %entry = f32[10]{0} parameter(1)
        %index = s32[] parameter(2)
        %other = f32[1000]{0} OPCODE(%log)
        ROOT %updated = f32[1000]{0} dynamic-update-slice(%other, %entry, %index)
    """
    assert count_fusion(body.replace("OPCODE", "bitcast")) == {"bytes": 40 + 4 + 40}
    assert count_fusion(body.replace("OPCODE", "negate")) == {"bytes": 4000 + 40 + 4 + 4000}


@pytest.mark.parametrize(
    ("dtype", "attribute", "unit", "pass_count"),
    [
        ("f8e4m3fn", "", "fp8", 1),
        ("bf16", ", operand_precision={highest,highest}", "bf16", 1),
        ("f32", ', metadata={op_name="highest"}', "tf32", 1),
        ("f32", ", operand_precision={highest,highest}", "fp32", 1),
        ("f32", ", algorithm=dot_f32_f32_f32", "fp32", 1),
        ("f32", ", algorithm=dot_tf32_tf32_f32_x3", "tf32", 3),
        ("f32", ", algorithm=dot_bf16_bf16_f32_x6", "bf16", 6),
    ],
)
def test_dot_runs_at_the_rate_of_its_precision(dtype, attribute, unit, pass_count):
    work = count_instruction(
        f"f32[2,3,7] dot(%a, %b), lhs_batch_dims={{0}}, lhs_contracting_dims={{1}}{attribute}",
        a=f"{dtype}[2,5,3]",
        b=f"{dtype}[2,5,7]",
    )
    del work["bytes"]
    assert work == {f"{unit}_matmul_flops": pass_count * 2 * (2 * 3 * 5 * 7)}


def test_cublas_call_does_not_write_its_workspace():
    work = count_instruction(
        '(f32[3,7]{1,0}, s8[4096]{0}) custom-call(%a, %b), custom_call_target="__cublas$lt$matmul"'
        ', backend_config={"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"],'
        '"rhs_contracting_dimensions":["0"]},"operand_precision":["HIGHEST","HIGHEST"]}',
        a="f32[3,5]",
        b="f32[5,7]",
    )
    assert work == {"bytes": 4 * (15 + 35 + 21), "fp32_matmul_flops": 210}


@pytest.mark.parametrize(
    ("target", "result", "operands"),
    [
        ("Forward", "y", "%x, %w"),
        ("BackwardInput", "x", "%y, %w"),
        ("BackwardFilter", "w", "%x, %y"),
    ],
)
def test_convolution_and_its_gradients_have_equal_flops(target, result, operands):
    shapes = {"x": "bf16[2,8,8,4]", "w": "bf16[6,3,3,4]", "y": "bf16[2,4,4,6]"}
    work = count_instruction(
        f"({shapes[result]}, u8[64]) custom-call({operands}), window={{size=3x3 stride=2x2}}, "
        f'dim_labels=b01f_o01i->b01f, custom_call_target="__cudnn$conv{target}"',
        **shapes,
    )
    assert work == {"bytes": 2 * (512 + 216 + 192), "bf16_matmul_flops": 2 * 192 * (3 * 3 * 4)}


def test_loops_repeat_and_a_conditional_takes_its_slowest_branch():
    kernels = list_kernels(
        small="%x = f32[1] parameter(0)\nROOT %small_copy = f32[1] copy(%x)",
        large="%x = f32[99] parameter(0)\nROOT %large_copy = f32[99] copy(%x)",
        main="""
            %x = f32[1] parameter(0)
            %a = f32[1] while(%x), body=%small, backend_config={"known_trip_count":{"n":"3"}}
            %b = f32[1] conditional(%x), branch_computations={%small, %large}
            ROOT %c = f32[1] while(%x), condition=%large, body=%small
        """,
    )
    assert [x.name for x in kernels] == [*["small_copy"] * 3, "large_copy", "small_copy"]


@pytest.fixture
def plgpu():
    return pytest.importorskip("jax.experimental.pallas.mosaic_gpu")


def trace_kernel(plgpu, body, *inputs, name="example", **options):
    options = {"grid": (3, 2), "grid_names": ("row", "column")} | options
    function = plgpu.kernel(body, out_type=inputs[0], kernel_name=name, **options)
    (kernel,) = pallas_kernels.list_kernels(jax.make_jaxpr(jax.jit(function))(*inputs).jaxpr)
    return kernel


def create_shape(*dimensions, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(dimensions, dtype)


def test_pallas_arithmetic_is_grid_times_trip_counts_times_operations(plgpu):
    def body(x_ref, y_ref):
        @pl.loop(0, 10, step=2)
        def _(index):
            x = lax.fori_loop(0, 4, lambda _, x: jnp.exp(x * x + 1), x_ref[...])
            y_ref[...] = lax.cond(index > 0, lambda: lax.rsqrt(x), lambda: lax.rsqrt(lax.rsqrt(x)))

    work = trace_kernel(plgpu, body, create_shape(128, 128)).work
    element_count = 6 * 5 * 128 * 128
    assert work[SPECIAL] == element_count * (4 + 2)
    assert work[FP32] == pytest.approx(element_count * 4 * 2, rel=1e-3)  # And the scalar indices.
    assert UNKNOWN_LOOPS not in work


def test_pallas_loop_with_dynamic_bounds_is_flagged(plgpu):
    def body(x_ref, y_ref):
        y_ref[...] = lax.fori_loop(0, lax.axis_index("row"), lambda _, x: x + 1, x_ref[...])

    assert trace_kernel(plgpu, body, create_shape(128)).work[UNKNOWN_LOOPS]


def test_wgmma_counts_the_slices_of_its_references(plgpu):
    def body(x_ref, y_ref, left_ref, right_ref, accumulator_ref):
        @pl.loop(0, 4)
        def _(index):
            plgpu.wgmma(accumulator_ref, left_ref.at[index], right_ref)

        y_ref[...] = accumulator_ref[...]

    transforms = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
    scratch_types = [
        plgpu.SMEM((4, 64, 128), jnp.bfloat16, transforms=transforms),
        plgpu.SMEM((128, 256), jnp.bfloat16, transforms=transforms),
        plgpu.ACC((64, 256), jnp.float32),
    ]
    kernel = trace_kernel(plgpu, body, create_shape(64, 256), scratch_types=scratch_types)
    assert kernel.work["bf16_matmul_flops"] == 6 * 4 * 2 * 64 * 128 * 256


def test_pipeline_counts_every_step(plgpu):
    def body(x_ref, y_ref):
        def run_step(_, x_block, y_block):
            y_block[...] = lax.rsqrt(x_block[...])

        specs = [plgpu.BlockSpec((128,), lambda index: (index,))]
        plgpu.emit_pipeline(run_step, grid=(7,), in_specs=specs, out_specs=specs)(x_ref, y_ref)

    assert trace_kernel(plgpu, body, create_shape(7 * 128)).work[SPECIAL] == 6 * 7 * 128


def test_custom_call_takes_the_arithmetic_of_the_kernel_with_its_name_and_shapes(plgpu):
    def body(x_ref, y_ref):
        y_ref[...] = lax.rsqrt(x_ref[...])

    def count_call(name):
        (kernel,) = list_kernels(
            pallas,
            main=f"""
                %x = f32[128]{{0}} parameter(0)
                ROOT %y = f32[128]{{0}} custom-call(%x), {target}, metadata={{op_name="f/{name}/m"}}
            """,
        )
        return kernel.work

    target = 'custom_call_target="mosaic_gpu_v2"'
    pallas = [
        trace_kernel(plgpu, body, create_shape(256)),
        trace_kernel(plgpu, body, create_shape(128)),
        trace_kernel(plgpu, body, create_shape(128), name="other", grid=(9, 9)),
    ]
    assert count_call("example") == {"bytes": 1024, SPECIAL: 6 * 128}
    with pytest.raises(LookupError, match="missing"):
        count_call("missing")
