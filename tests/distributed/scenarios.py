"""What every rank of a test job runs: scenarios.py BACKEND TRANSPORT [SCENARIO ...]. Each checks its own results."""

import copy
import sys

import numpy as np

import minidl
import minidl.distributed as dist
import minidl.nn.functional as F
from minidl import nn
from minidl.distributed.world import current_world
from minidl.nn.parallel import DistributedDataParallel
from minidl.utils.data import DistributedSampler

SCENARIOS = {}

# The runs differ in the order of float64 sums of up to 11 * 6 * 6 terms, in each of 4 steps.
TOLERANCE = 11 * 6 * 6 * 4 * np.finfo(np.float64).eps


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return "no error"


def assert_close(found, expected, label=""):
    found, expected = np.array(found.tolist(), float), np.array(expected.tolist(), float)
    assert found.shape == expected.shape, label
    assert np.all(abs(found - expected) <= TOLERANCE * abs(expected).max(initial=1)), (label, found, expected)


def assert_same_state(model, reference):
    for name, expected in reference.state_dict().items():
        assert_close(model.state_dict()[name], expected, name)


def assert_identical_on_all_ranks(model):
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, [tensor.tolist() for tensor in model.state_dict().values()])
    assert all(state == states[0] for state in states)


def network(seed=0):
    minidl.manual_seed(seed)
    with minidl.use_backend("numpy"):
        layers = [nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 5)]
        return nn.Sequential(*layers, nn.BatchNorm1d(5, momentum=None), nn.Tanh(), nn.Linear(5, 3)).double()


def dataset(size):
    random = np.random.default_rng(1)
    return random.normal(size=(size, 2, 6, 6)), random.integers(3, size=size)


def trainer(model, parameters):
    optimizer = minidl.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)

    def step(images, labels, weight):
        optimizer.zero_grad()
        (F.cross_entropy(model(images), labels, reduction="sum") * weight).backward()
        optimizer.step()

    return step


def train_beside_one_process(batches, compiled):
    """`batches` holds, for each step, each rank's indices. Ranks start from different weights."""
    rank, size, (images, labels) = dist.get_rank(), dist.get_world_size(), dataset(11)
    reference = network()
    model = nn.SyncBatchNorm.convert_sync_batchnorm(network(seed=rank).to(minidl.current_backend()))
    wrapper = DistributedDataParallel(model, bucket_cap_mb=200 / 2**20)
    step = trainer(minidl.compile(wrapper) if compiled == "module" else wrapper, model.parameters())
    step = minidl.compile(step) if compiled in ("step", "logging") else step
    if compiled == "logging" and rank == 0:  # a cut in the middle of backward, while buckets are under way
        model[0].weight.register_hook(lambda grad: print(end=f"{grad.sum().item()}"[:0]))
    reference_step = trainer(reference, reference.parameters())
    for shares in batches:
        own, joined = np.array(shares[rank], int), np.concatenate(shares).astype(int)
        step(minidl.tensor(images[own]), minidl.tensor(labels[own]), size / len(joined))
        with minidl.use_backend("numpy"):
            reference_step(minidl.tensor(images[joined]), minidl.tensor(labels[joined]), 1 / len(joined))
    assert_same_state(model, reference)
    assert_identical_on_all_ranks(model)
    return step


def sampled_batches():
    """Two epochs of 11 samples, which no count of ranks here divides, in a long batch and a short one."""
    size, batches = dist.get_world_size(), []
    for epoch in range(2):
        samplers = [DistributedSampler(range(11), size, rank) for rank in range(size)]
        for sampler in samplers:
            sampler.set_epoch(epoch)
        own = DistributedSampler(range(11))
        own.set_epoch(epoch)
        assert list(own) == list(samplers[dist.get_rank()])
        cut = {2: 4, 3: 3}.get(size, 7)
        batches += [[list(sampler)[part] for sampler in samplers] for part in (slice(cut), slice(cut, None))]
    return batches


def uneven_batches():
    """One rank after another has nothing, or a single sample, so each traces at other steps than the rest."""
    size = dist.get_world_size()
    counts = [[0, 5, 1], [4, 0, 1], [1, 5, 0], [4, 5, 1]] if size > 1 else [[5], [4], [5], [4]]
    return [np.split(np.arange(11), np.cumsum(row[:size]))[:size] for row in counts]


@scenario
def eager_training_matches_one_process():
    train_beside_one_process(sampled_batches(), None)


@scenario
def compiled_step_matches_one_process():
    step = train_beside_one_process(sampled_batches(), "step")
    assert "was replayed" in (text := minidl.tracing.explain(step)) or "can be replayed" in text, text


@scenario
def a_rank_that_logs_keeps_in_step_with_those_that_replay():
    train_beside_one_process(sampled_batches()[:1] * 4, "logging")


@scenario
def compiled_module_matches_one_process():
    train_beside_one_process(sampled_batches(), "module")


@scenario
def uneven_and_empty_batches_match_one_process():
    train_beside_one_process(uneven_batches(), None)


@scenario
def compiled_uneven_and_empty_batches_match_one_process():
    train_beside_one_process(uneven_batches(), "step")


@scenario
def collectives_give_every_rank_the_result():
    rank, size = dist.get_rank(), dist.get_world_size()
    table = np.array([[other + 1, 3 - other, 0, other] for other in range(size)])
    expected = {"SUM": table.sum(0), "PRODUCT": table.prod(0), "MIN": table.min(0), "MAX": table.max(0)}
    for dtype in (minidl.float32, minidl.bfloat16, minidl.float16, minidl.int64, minidl.int16, minidl.bool):
        own = minidl.tensor(table[rank], dtype=dtype)
        for op, values in {**expected, **({"AVG": table.mean(0)} if dtype.is_floating_point else {})}.items():
            tensor = own.clone()
            dist.all_reduce(tensor, dist.ReduceOp[op])
            assert tensor.tolist() == minidl.tensor(values, dtype=dtype).tolist(), (dtype, op)
        rows, stacked = [minidl.empty_like(own) for _ in range(size)], own.new_empty(size, 4)
        dist.all_gather(rows, own)
        dist.all_gather_into_tensor(stacked, own, async_op=True).wait()
        assert [row.tolist() for row in rows] == stacked.tolist() == minidl.tensor(table, dtype=dtype).tolist()
        dist.broadcast(own, size - 1)
        assert own.tolist() == stacked[-1].tolist()

    matrix, scalar, later = minidl.ones(2, 3), minidl.tensor(1.0), minidl.ones(2)
    dist.all_reduce(matrix[:, 1])
    dist.all_reduce(minidl.ones(0))
    dist.reduce(scalar, 0)
    dist.all_reduce(later, async_op=True)
    dist.barrier()
    assert matrix.tolist() == [[1, size, 1]] * 2 and later.tolist() == [size] * 2
    assert scalar.item() == (1 if rank else size)
    objects = [rank, {"from": rank}]
    dist.broadcast_object_list(objects, size - 1)
    assert objects == [size - 1, {"from": size - 1}] and dist.get_node_local_rank() == rank


@scenario
def a_program_keeps_collectives_that_repeat_or_go_unused():
    rank, size = dist.get_rank(), dist.get_world_size()

    @minidl.compile
    def total(x):
        first, second = x * 1, x * (1 + rank)  # the same twice on rank 0, which alone ignores the first
        dist.all_reduce(first)
        dist.all_reduce(second, async_op=True).wait()
        return second + first if rank else second

    for value in (1.0, 2.0):
        assert total(minidl.full((3,), value)).tolist() == [value * (size * (size + 1) / 2 + size * (rank > 0))] * 3


@scenario
def no_sync_leaves_gradients_local_until_the_next_backward():
    rank, size = dist.get_rank(), dist.get_world_size()
    for compile in (lambda function: function, minidl.compile):
        model = DistributedDataParallel(nn.Linear(2, 1, bias=False).double())
        accumulate = compile(lambda x, model=model: model(x).sum().backward())
        x = minidl.full((1, 2), rank + 1.0, dtype=minidl.float64)
        for _ in range(2):
            model.zero_grad()
            with model.no_sync():
                accumulate(x)
                accumulate(x)
            assert model.module.weight.grad.tolist() == [[2 * (rank + 1)] * 2]
            accumulate(x)
            assert_close(model.module.weight.grad, np.full((1, 2), 3 * (size + 1) / 2))


@scenario
def buffers_follow_rank_0_unless_told_not_to():
    rank = dist.get_rank()
    for broadcast in (True, False):
        model = DistributedDataParallel(nn.BatchNorm1d(2, momentum=0.5).double(), broadcast_buffers=broadcast)
        x = minidl.tensor([[0.0, 1], [4, 3]], dtype=minidl.float64) + 8 * rank
        (model(x) + model(x)).sum().backward()
        assert model.module.running_mean.tolist() == [0.75 * (2 + 8 * rank * (not broadcast))] * 2
        model.eval()
        model.module.running_mean.fill_(2 + rank)
        assert (abs(model(x - 8 * rank).sum().item()) < TOLERANCE) == (broadcast or not rank)
        if not rank:
            with minidl.no_grad():
                model(x)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(nn.Parameter(minidl.ones(2, dtype=minidl.float64)) for _ in range(4))

    def forward(self, chosen):
        return self.weights[chosen].sum()


@scenario
def unused_parameters_raise_or_are_found():
    rank, size = dist.get_rank(), dist.get_world_size()
    strict = DistributedDataParallel(Branches())
    assert "no gradient to weights.3, weights.2, weights.1" in error_of(strict(0).backward)
    model = DistributedDataParallel(Branches(), find_unused_parameters=True)
    model(rank).backward()
    for at, weight in enumerate(model.module.weights):
        assert (weight.grad is None) == (at >= size)
        if at < size:
            assert_close(weight.grad, np.full(2, 1 / size))


@scenario
def a_copy_and_a_thawed_parameter_are_averaged_and_a_dropped_wrapper_is_not():
    rank, size = dist.get_rank(), dist.get_world_size()
    layer, x = nn.Linear(2, 1).double(), minidl.full((1, 2), rank + 1.0, dtype=minidl.float64)
    layer.weight.requires_grad_(False)
    model = DistributedDataParallel(layer)
    layer.weight.requires_grad_(True)
    for wrapper in (copy.deepcopy(model), model):
        wrapper(x).sum().backward()
        assert_close(wrapper.module.weight.grad, np.full((1, 2), (size + 1) / 2))
    del model, wrapper
    layer.zero_grad()
    layer(x).sum().backward()
    assert layer.weight.grad.tolist() == [[rank + 1] * 2]


@scenario
def buckets_start_before_backward_ends():
    model = DistributedDataParallel(nn.Sequential(*[nn.Linear(2, 2, bias=False) for _ in range(3)]), bucket_cap_mb=0)
    in_flight = []
    model.module[0].weight.register_hook(lambda _: in_flight.append(len(current_world("test").unfinished)))
    model(minidl.ones(1, 2)).sum().backward()
    assert in_flight == [2] and not current_world("test").unfinished


@scenario
def sync_batch_norm_is_accurate_far_from_zero():
    rank, size = dist.get_rank(), dist.get_world_size()
    values = np.random.default_rng(2).normal(1000, 0.1, (size, 64, 2)).astype(np.float32)
    layer = nn.SyncBatchNorm(2, momentum=1.0, affine=False)
    layer(minidl.tensor(values[rank]))
    exact = values.astype(float).reshape(-1, 2).var(0, ddof=1)
    # Each rank's mean is rounded at 1000, and lies about 0.1 / 8 from the joint one; raw sums would be off by 0.1.
    bound = 4 * np.spacing(np.float32(1000)) * 0.1 / 8
    assert abs(np.array(layer.running_var.tolist()) - exact).max() <= bound


@scenario
def ranks_that_disagree_get_an_error_that_names_the_difference():
    last = dist.get_rank() == dist.get_world_size() - 1
    message = error_of(DistributedDataParallel, nn.Linear(2, 3 + last))
    assert "models differ" in message and "weight, float32 (3, 2)" in message and "weight, float32 (4, 2)" in message
    message = error_of(DistributedDataParallel, nn.Linear(2, 3, bias=last))
    assert "models differ" in message and "bias" in message
    message = error_of(dist.all_reduce, minidl.ones(2 + last))
    assert "all_reduce (sum) of 2 float32" in message and "all_reduce (sum) of 3 float32" in message


def main(backend, transport, *names):
    if backend == "emulator":
        from minidl_cupy.executor.backend import CupyBackend
        from tests.emulator import emulated_device

        backend = CupyBackend(emulated_device())
    minidl.set_backend(backend)
    dist.init_process_group(None if transport == "default" else transport)
    for name in names or SCENARIOS:
        SCENARIOS[name]()
        dist.barrier()
        if dist.get_rank() == 0:
            print(f"passed {name} by {current_world('test').connected.get(minidl.current_backend())}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
