"""Programs on PyTorch's tensors: strides, aliases, memory and replay."""

import weakref

import pytest
import torch

from minidl.core import dtypes
from minidl.core.primitives import Matmul, Permute, Pointwise, Reduce
from minidl.core.program import Program, Value, Write, make_node
from minidl.core.spec import Spec
from minidl_torch import execution
from minidl_torch.execution import executable, routine, segments
from minidl_torch.execution.routine import COST_OF_A_MISS, FULL_CREDIT
from minidl_torch.execution.stash import SMALL_BYTES

F32 = dtypes.float32


def values(count, *shape):
    return [Value(Spec(shape, F32)) for _ in range(count)]


def of_node(primitive, *operands):
    node = make_node(primitive, *operands)
    return Program(tuple(item for item in operands if isinstance(item, Value)), (node,), node.results)


def whole_numbers(device, *shape):
    """Their sums and products are exact."""
    return torch.randint(-4, 5, shape, device=device).float()


@pytest.mark.parametrize("primitive", [Pointwise("mul", F32), Matmul()], ids=["generated", "product"])
@pytest.mark.parametrize("strides", [None, (16, 4, 1), (1, 2, 8), (40, 1, 5)])
def test_an_output_has_the_strides_that_were_asked_for(anywhere, primitive, strides):
    a, b = whole_numbers(anywhere, 2, 2, 4, 4)
    (result,) = executable(of_node(primitive, *values(2, 2, 4, 4)), anywhere, [strides])([a, b])
    assert torch.equal(result, a @ b if isinstance(primitive, Matmul) else a * b)
    assert strides in (None, result.stride())


def test_the_kernel_that_makes_an_output_stores_it_in_the_wanted_strides(card):
    run = executable(of_node(Pointwise("mul", F32), *values(2, 2, 4, 4)), card, [(1, 2, 8)])
    run(list(whole_numbers(card, 2, 2, 4, 4)))
    (only,) = run.routines.values()
    assert len(only.lowered.tasks) == 1


def test_one_executable_takes_inputs_in_any_strides_and_at_any_offset(anywhere):
    run = executable(of_node(Pointwise("add", F32), *values(2, 4, 8)), anywhere)
    memory, other = whole_numbers(anywhere, 200), whole_numbers(anywhere, 4, 8)
    for strides, offset in [((8, 1), 0), ((8, 1), 1), ((1, 4), 0), ((0, 1), 4), ((1, 1), 0), ((20, 2), 3), ((8, 1), 0)]:
        view = memory.as_strided((4, 8), strides, offset)
        assert torch.equal(run([view, other])[0], view + other)


def test_a_write_to_an_input_that_another_overlaps_is_seen_by_no_read(anywhere):
    target, source = values(2, 16, 16)
    turned = make_node(Permute((1, 0)), source)
    total = make_node(Pointwise("add", F32), target, turned.results[0])
    program = Program((target, source), (turned, total), (), (Write(target, total.results[0]),))
    run, (x, y) = executable(program, anywhere), whole_numbers(anywhere, 2, 16, 16)
    for other in (y, x, y):
        expected = x + other.T
        assert run([x, other]) == [] and torch.equal(x, expected)


def test_values_are_stashed_alike_whatever_the_strides_of_the_inputs(card):
    run = executable(of_node(Pointwise("add", F32), *values(2, 4, 8)), card, stashed=1)
    rows = whole_numbers(card, 4, 8)
    columns = rows.T.contiguous().T
    for x in (rows, columns):
        bundle, _ = run([x, x])
        assert torch.equal(bundle[: rows.nbytes].view(torch.float32), 2 * rows.flatten())


def test_staging_takes_inputs_that_are_expanded_misaligned_or_written(card, monkeypatch):
    monkeypatch.setattr(routine, "FULL_CREDIT", -1)
    target, source = values(2, 4, 8)
    total = make_node(Pointwise("add", F32), target, source)
    run = executable(Program((target, source), (total,), total.results, (Write(target, source),)), card, None, True)
    memory = whole_numbers(card, 80)
    for strides, offset in [((0, 1), 4), ((20, 2), 0), ((8, 1), 1)]:
        for x in whole_numbers(card, 2, 4, 8):
            view = memory.as_strided((4, 8), strides, offset)
            expected = x + view
            assert torch.equal(run([x, view])[0], expected) and torch.equal(x, view)
    assert all(each.launches.staged for each in run.routines.values())


def test_empty_tensors_pass_through(anywhere):
    empty = torch.empty(0, 3, device=anywhere)
    (result,) = executable(of_node(Pointwise("add", F32), *values(2, 0, 3)), anywhere, [(3, 1)], True)([empty, empty])
    assert result.shape == (0, 3)


def test_another_device_is_refused_by_name():
    with pytest.raises(ValueError, match="'cpu' and 'cuda' tensors, got meta"):
        executable(of_node(Pointwise("add", F32), *values(2, 3)), torch.device("meta"))


def chain(length, size):
    """Like a backward pass: each step uses up one input and makes one output of the same size."""
    inputs, nodes = values(length + 1, size, size), []
    carried = inputs[0]
    for value in inputs[1:]:
        nodes.append(make_node(Matmul(), carried, value))
        nodes.append(make_node(Matmul(), nodes[-1].results[0], value))
        carried = nodes[-1].results[0]
    return Program(tuple(inputs), tuple(nodes), tuple(node.results[0] for node in nodes[1::2]))


def permutations(device, count, size):
    return [torch.eye(size, device=device)[torch.randperm(size, device=device)] for _ in range(count)]


def chained(inputs):
    results = [inputs[0]]
    for factor in inputs[1:]:
        results.append(results[-1] @ factor @ factor)
    return results[1:]


def test_inputs_are_freed_as_the_outputs_are_made(card, monkeypatch):
    monkeypatch.setattr(segments, "LEAST_SLACK_BYTES", 0)
    length, size, runner = 8, 16, execution.card_of(card)
    inputs = permutations(card, length + 1, size)
    expected, alive, counts = chained(inputs), list(map(weakref.ref, inputs)), []
    allocate = runner.empty

    def counting(*arguments):
        alive.append(weakref.ref(tensor := allocate(*arguments)))
        counts.append(sum(each().nbytes for each in alive if each() is not None) / expected[0].nbytes)
        return tensor

    monkeypatch.setattr(runner, "empty", counting)
    results = executable(chain(length, size), card)(inputs)
    assert all(map(torch.equal, results, expected)) and inputs == []
    assert max(counts) <= length + 3  # and not twice the length


def test_a_replay_overwrites_nothing_that_is_still_held(card, monkeypatch):
    engine, records = execution.card_of(card).engine, []
    record = engine.record
    monkeypatch.setattr(engine, "record", lambda *arguments: records.append(0) or record(*arguments))
    run, kept = executable(chain(3, 16), card, None, True), []
    for _ in range(FULL_CREDIT // COST_OF_A_MISS + 6):
        inputs = permutations(card, 4, 16)
        kept.append((run(inputs.copy()), chained(inputs)))
    assert all(all(map(torch.equal, *pair)) for pair in kept)
    assert len(records) == 1  # once they are staged, small tensors have no say in a graph's addresses


@pytest.mark.parametrize("keeps", [False, True])
def test_large_tensors_are_replayed_where_they_lie_and_only_there(card, keeps):
    size = SMALL_BYTES // 4 + 8
    (x,), (factor,) = values(1, 1, size), values(1, 1, 1)
    nodes = [make_node(Pointwise("mul", F32), x, factor)]
    for _ in range(3):  # a reduction and its use are two launches
        nodes.append(make_node(Reduce("max", (1,), F32), nodes[-1].results[0]))
        nodes.append(make_node(Pointwise("sub", F32), nodes[-2].results[0], nodes[-1].results[0]))
    run = executable(Program((x, factor), tuple(nodes), nodes[-1].results, resident=frozenset([x])), card, None, True)
    data, scale, kept = whole_numbers(card, 1, size), torch.empty(1, 1, device=card), []
    for step in range(1, 5):
        kept.append((run([data, scale.fill_(step)])[0], step * (data - data.max())))
        assert all(torch.equal(*pair) for pair in kept)
        del kept[: 0 if keeps else None]
    (only,) = run.routines.values()
    assert any(runner.graphs for _, runner, _ in only.steps) != keeps
