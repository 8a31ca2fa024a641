import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minidl
from minidl import nn
from minidl.core import dtypes
from minidl.core.primitives import Conv, ConvInputGrad, Matmul, MaxPool, Permute, Pointwise, Reduce
from minidl.fusion import Group, fuse
from minidl.numpy_backend import NumpyBackend
from minidl.testing.checks import ProgramBuilder
from tests.fusion.drawing import draw_inputs, programs
from tests.fusion.evaluation import evaluate
from tests.tracing.twins import program_of

ACTIVATION = (4, 8, 6, 6)


def assert_fused_agrees(program, inputs, in_place=True):
    after = [array.copy() for array in inputs]
    expected = [*NumpyBackend().compile(program)(*after), *after]
    for got, wanted in zip(evaluate(fuse(program, in_place), inputs), expected, strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_array_equal(got.astype(np.float64), wanted.astype(np.float64))


@settings(max_examples=12 * settings().max_examples)
@given(programs(most_moves=14), st.booleans())
def test_a_fused_program_computes_what_the_unfused_one_does(program, in_place):
    assert_fused_agrees(program, draw_inputs(program), in_place)


@pytest.mark.parametrize("op", ["lt", "le"])
@pytest.mark.parametrize("bound", [-1, 0, 0.1, 3, 6, 7])
def test_shortened_clamps_keep_every_answer_even_for_nan(op, bound):
    x = np.array([np.nan, -np.inf, -1, 0, 0.1, 3, 6, 7, np.inf], dtypes.bfloat16.numpy)
    node = ProgramBuilder(x)
    wide = node(Pointwise("cast", dtypes.float32), node.inputs[0])
    for low, high in (0, 6), (0.1, 3):
        above = node(Pointwise("where", dtypes.float32), node(Pointwise("lt", dtypes.float32), wide, low), low, wide)
        both = node(Pointwise("where", dtypes.float32), node(Pointwise("lt", dtypes.float32), high, above), high, above)
        clamped = node(Pointwise("cast", dtypes.bfloat16), both)
        tests = [node(Pointwise(op, dtypes.float32), *sides) for sides in ((clamped, bound), (bound, clamped))]
        assert_fused_agrees(node.build(clamped, *tests), [x])


def traced(function, *arguments):
    compiled = minidl.compile(function)
    compiled(*arguments)
    return fuse(program_of(compiled))


def training_step(*layers):
    model = nn.Sequential(*layers)
    optimizer = minidl.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(x):
        optimizer.zero_grad()
        with minidl.autocast("cpu", minidl.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss

    return model, traced(step, minidl.randn(ACTIVATION))


def block(activation=nn.ReLU):
    return nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), activation()


def anchored(fused, kind):
    return [
        unit for unit in fused.units if isinstance(unit, Group) and unit.anchor and type(unit.anchor.primitive) is kind
    ]


def names(group):
    return [node.primitive.name for node in group.body.nodes]


def passes(fused):
    """How often an activation is read or written. Masks, at a bit an element, do not count."""
    specs = [value.spec for unit in fused.units for value in (*unit.reads, *unit.stores)]
    return sum(shape == ACTIVATION and dtype is not dtypes.bool_ for shape, dtype in specs)


def test_in_inference_convolution_norm_residual_and_relu_are_one_kernel():
    conv, norm, _ = block()
    norm.eval()
    with minidl.no_grad():
        fused = traced(lambda x: (norm(conv(x)) + x).relu(), minidl.randn(ACTIVATION))
    (group,) = fused.units
    assert isinstance(group.anchor.primitive, Conv) and len(group.stores) == 1


def test_batch_norm_takes_its_statistics_and_backward_sums_in_the_convolutions():
    _, fused = training_step(*block(), *block())
    assert [[item.primitive.op for item in group.reductions] for group in anchored(fused, Conv)] == [["moments"]] * 2
    (backward,) = anchored(fused, ConvInputGrad)
    assert [item.primitive.op for item in backward.reductions] == ["sum", "sum"]


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU])
def test_one_more_block_costs_twelve_passes_over_an_activation(activation):
    short, long = (training_step(*[layer for _ in range(depth) for layer in block(activation)])[1] for depth in (2, 3))
    # Convolution 2 and normalizing 2. Backward: input gradient 3, normalizing 3 and weight gradient 2.
    assert passes(long) - passes(short) == 12


def test_after_a_residual_sum_backward_reads_a_mask_and_not_the_activation():
    class Residual(nn.Sequential):
        def forward(self, x):
            return (super().forward(x) + x).relu()

    _, fused = training_step(*block(), Residual(*block()[:2]), *block())
    backward = anchored(fused, ConvInputGrad)[0]
    arrays = sorted(access.value.spec.dtype.name for access in backward.body.loads if access.rank == 4)
    assert arrays == ["bfloat16", "bool"]


def test_an_activation_between_linear_layers_joins_their_products_whatever_the_rank():
    _, fused = training_step(nn.Linear(6, 24), nn.GELU(), nn.Linear(24, 6))
    with_cdf = [unit for unit in fused.units if isinstance(unit, Group) and "normal_cdf" in names(unit)]
    assert len(with_cdf) == 2 and all(unit.anchor and "erf" not in names(unit) for unit in with_cdf)


def test_only_gelus_own_spelling_in_float32_becomes_the_normal_cdf():
    def operations(scale, dtype):
        (group,) = traced(lambda x: (x * scale).erf() * 0.5 + 0.5, minidl.randn(5, dtype=dtype)).units
        return names(group)

    assert operations(0.5**0.5, minidl.float32) == ["normal_cdf"]
    for scale, dtype in ((0.7, minidl.float32), (0.5**0.5, minidl.float64), (0.5**0.5, minidl.bfloat16)):
        assert operations(scale, dtype) == ["mul", "erf", "mul", "add"]


def test_a_batched_product_takes_pointwise_work_and_the_sums_of_its_columns():
    def function(a, b):
        result = (a @ b).relu()
        return result, result.sum((0, 1)), result.sum((0, 2))

    first, second = traced(function, minidl.randn(2, 3, 4), minidl.randn(2, 4, 5)).units
    assert first.anchor and first.body.nodes and first.reduced_axes == (0, 1) and not second.anchor


@pytest.mark.parametrize("is_used_as_it_is", [False, True])
def test_a_product_that_is_only_wanted_transposed_is_computed_so(is_used_as_it_is):
    arrays = [np.arange(24, dtype=np.float32).reshape(2, 3, 4), np.arange(40, dtype=np.float32).reshape(2, 4, 5)]
    node = ProgramBuilder(*arrays)
    product = node(Matmul(), *node.inputs)
    program = node.build(node(Permute((0, 2, 1)), product), *[product] * is_used_as_it_is)
    (group,) = anchored(fuse(program), Matmul)
    assert group.shape == ((2, 3, 5) if is_used_as_it_is else (2, 5, 3))
    assert_fused_agrees(program, arrays)


@pytest.mark.parametrize("order", [1, -1])
def test_a_sum_over_more_axes_starts_in_the_pass_of_one_over_fewer(order):
    x = np.arange(np.prod(ACTIVATION), dtype=np.float32).reshape(ACTIVATION)
    node = ProgramBuilder(x)
    pairs = [(node.inputs[0], (2, 3)), (node(Pointwise("neg", dtypes.float32), node.inputs[0]), (0, 2, 3))]
    program = node.build(*(node(Reduce("sum", axes, dtypes.float32), value) for value, axes in pairs[::order]))
    assert passes(fuse(program)) == 1
    assert_fused_agrees(program, [x])


def test_max_pool_normalizes_its_own_input_and_its_gradient_is_never_stored():
    _, fused = training_step(*block(), nn.MaxPool2d(2))
    (pool,) = anchored(fused, MaxPool)
    assert pool.prologue.nodes
    stored = [value for unit in fused.units for value in unit.stores if value.spec.shape == ACTIVATION]
    assert len(stored) == 3  # the cast input, the convolution's result, and the gradient of that


def test_a_max_pool_loads_what_its_windows_would_compute_many_times_over():
    _, fused = training_step(nn.Conv2d(8, 8, 1), nn.SiLU(), nn.MaxPool2d(5, 1, 2))
    (pool,) = anchored(fused, MaxPool)
    assert not pool.prologue.nodes


def test_every_update_of_a_step_is_in_place_and_in_the_last_stage():
    model, fused = training_step(*block(), *block())
    last = {value for unit in fused.stages[-1] for value in unit.stores}
    assert len(fused.writes) > 2 * len(list(model.parameters()))
    assert all(source in last for _, source in fused.writes)
    assert not last.intersection(value for unit in fused.units for value in unit.reads)
    assert any(len(unit.body.nodes) > 1 for unit in fused.stages[-1])


def test_a_write_that_would_race_with_its_own_reads_goes_through_a_copy():
    x = np.arange(9, dtype=np.float32).reshape(3, 3)
    node = ProgramBuilder(x)
    (value,) = node.inputs
    straight, turned = (node(Pointwise("neg", dtypes.float32), item) for item in (value, node(Permute((1, 0)), value)))
    assert len(fuse(node.build(writes={value: straight})).stages) == 1
    assert len(fuse(node.build(writes={value: turned})).stages) == 2


def test_a_very_long_chain_is_cut_into_kernels_of_bounded_length():
    x = np.zeros(4, np.float32)
    node = ProgramBuilder(x)
    (value,) = node.inputs
    for _ in range(5000):
        value = node(Pointwise("add", dtypes.float32), value, 1)
    fused = fuse(node.build(value))
    assert max(len(unit.body.nodes) for unit in fused.units) <= 200
    np.testing.assert_array_equal(evaluate(fused, [x])[0], 5000)


@pytest.mark.parametrize(("side", "shape"), [(32, (16, 128, 1, 1)), (4, (16, 128, 4, 4))], ids=["large", "small"])
def test_slow_work_on_each_samples_channels_is_done_once_for_a_large_image(side, shape):
    x, gate = (np.random.default_rng(0).standard_normal((16, 128, n, n), np.float32) for n in (side, 1))
    node = ProgramBuilder(x, gate)
    share = node(Pointwise("div", dtypes.float32), node.inputs[1], side**2)
    program = node.build(node(Pointwise("add", dtypes.float32), node.inputs[0], share))
    dividing = [unit for unit in fuse(program).units if any(n.primitive.name == "div" for n in unit.body.nodes)]
    assert [unit.shape for unit in dividing] == [shape]
    assert_fused_agrees(program, [x, gate])
