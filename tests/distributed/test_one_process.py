"""What needs no second process."""

import gc
import os
import sys
import weakref
from datetime import timedelta

import pytest

import minidl
import minidl.distributed as dist
from minidl import nn
from minidl.core.backend import Backend
from minidl.core.launch import Launch, find_launch
from minidl.core.primitives import Collective, ConvWeightGrad
from minidl.fusion import Step, fuse
from minidl.nn.parallel import DistributedDataParallel
from minidl.numpy_backend import NumpyBackend
from minidl.utils.data import DataLoader, DistributedSampler
from tests.distributed import scenarios
from tests.tracing.twins import program_of


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("PMI", "OMPI_", "SLURM_", "PALS_", "MPI_LOCAL")) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    yield
    dist.destroy_process_group()


def set_environment(monkeypatch, text):
    for assignment in text.split():
        monkeypatch.setenv(*assignment.split("="))


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("", Launch()),
        ("PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1", Launch(True, 5, 8, 1, True)),
        ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1", Launch(True, 5, 8, 1, True)),
        ("SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1", Launch(True, 5, 8, 1, True)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", Launch()),  # a batch script itself
        (
            "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1",
            (True, 5, 8, 1, True),
        ),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", Launch(True, 5, 8, 1)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 TORCHELASTIC_RUN_ID=a PMI_RANK=1 PMI_SIZE=2", Launch(True, 5, 8, 1)),
        ("RANK=5 WORLD_SIZE=8 PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1", Launch(True, 5, 8, 1, True)),
        ("MINIDL_SPAWNED_RANK=3 PMI_RANK=1 PMI_SIZE=2", Launch(local_rank=3)),
        ("PMIX_RANK=5 PALS_LOCAL_RANKID=1", Launch(True, 5, None, 1, True)),
    ],
)
def test_each_launchers_variables_are_understood(monkeypatch, environment, expected):
    set_environment(monkeypatch, environment)
    assert find_launch() == expected


@pytest.mark.parametrize(("local_rank", "current", "cards", "chosen"), [(3, 0, 8, [3]), (3, 0, 2, [1]), (3, 5, 8, [])])
def test_a_rank_takes_its_local_card_unless_one_was_chosen(monkeypatch, local_rank, current, cards, chosen):
    cupy = pytest.importorskip("cupy")
    from minidl_cupy.executor import card

    used = []
    set_environment(monkeypatch, f"SLURM_PROCID=11 SLURM_STEP_NUM_TASKS=16 SLURM_LOCALID={local_rank}")
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: current)
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: cards)
    monkeypatch.setattr(cupy.cuda, "Device", lambda index: type("Card", (), {"use": lambda _: used.append(index)})())
    monkeypatch.setattr(card, "require_card", lambda: None)
    card.use_local_card()
    assert used == chosen


def test_an_exchange_that_nobody_waits_for_keeps_its_memory_after_the_group_is_gone():
    dist.init_process_group("nccl")  # by name, so that a world of one really exchanges
    work = weakref.ref(dist.all_reduce(minidl.ones(3, device="cpu"), async_op=True))
    dist.destroy_process_group()
    gc.collect()
    assert work() is not None


@pytest.mark.parametrize("initialized", [False, True])
def test_with_no_launcher_it_is_a_world_of_one_without_mpi(monkeypatch, initialized):
    monkeypatch.setitem(sys.modules, "mpi4py", None)  # so that importing it fails
    if initialized:
        dist.init_process_group()
    assert (dist.is_initialized(), dist.get_rank(), dist.get_world_size()) == (initialized, 0, 1)
    scenarios.compiled_step_matches_one_process()
    scenarios.collectives_give_every_rank_the_result()


@pytest.mark.parametrize(
    ("environment", "call", "message"),
    [
        ("", lambda: dist.init_process_group("ucc"), "backend must be .* got 'ucc'"),
        ("", lambda: dist.init_process_group(timeout=5), "timedelta, got 5"),
        ("", lambda: dist.init_process_group(timeout=timedelta(0)), "positive"),
        ("PMI_RANK=0 PMI_SIZE=1", lambda: dist.init_process_group(world_size=2, rank=0), "world_size=2, but it is 1"),
        ("", lambda: dist.init_process_group(world_size=2, rank=2), "got rank=2 and world_size=2"),
        ("RANK=0 WORLD_SIZE=2", lambda: dist.init_process_group("gloo"), r"MPI is needed: .*minidl\[mpi\].* mpiexec"),
        ("", lambda: [dist.init_process_group(), dist.init_process_group()], "exists already"),
        ("WORLD_SIZE=4", dist.init_process_group, "torchrun"),
        ("PMI_RANK=0 PMI_SIZE=2", dist.init_process_group, r"pip install \"minidl\[mpi\]"),
        ("PMI_RANK=0 PMI_SIZE=2", dist.get_rank, r"init_process_group\(\) first"),
        ("", lambda: dist.all_reduce(minidl.ones(1), group="other"), "group must be None"),
        ("", lambda: dist.all_reduce(minidl.ones(1), "sum"), "ReduceOp.SUM"),
        ("", lambda: dist.all_reduce([1.0]), "must be a Tensor"),
        ("", lambda: dist.all_reduce(minidl.arange(2), dist.ReduceOp.AVG), "floating point"),
        ("", lambda: dist.broadcast(minidl.ones(1), 1), "from 0 to 0, got 1"),
        ("", lambda: dist.all_gather([], minidl.ones(1)), "each of 1 ranks"),
        ("", lambda: dist.all_gather([minidl.ones(2)], minidl.ones(1)), "needs 1 elements"),
        ("", lambda: dist.all_gather([minidl.ones(1).long()], minidl.ones(1)), "must be float32"),
        ("", minidl.compile(dist.barrier, fullgraph=True), "barrier would cut the program"),
        ("", lambda: DistributedDataParallel(nn.ReLU()), "no parameter"),
        ("", lambda: DistributedDataParallel(nn.Linear(1, 1), [0, 1]), "at most one"),
        ("", lambda: DistributedDataParallel(nn.Linear(1, 1), bucket_cap_mb=-1), "0 or more"),
        ("", lambda: nn.SyncBatchNorm(3)(minidl.ones(3)), "at least 2D"),
        ("", lambda: DistributedSampler(range(3), 2, 2), "from 0 to 1, got 2"),
    ],
)
def test_bad_input_is_refused_with_the_cure(monkeypatch, environment, call, message):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    set_environment(monkeypatch, environment)
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        call()


def test_a_fused_step_starts_buckets_between_the_layers_and_finishes_them_at_the_end():
    dist.init_process_group("nccl")  # by name, so that one rank exchanges too
    layers = [nn.Conv2d(2, 2, 1, bias=False) for _ in range(3)]
    model = DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=0)
    step = minidl.compile(lambda x: model(x).square().sum().backward())
    step(minidl.ones(1, 2, 3, 3))
    steps = [unit if isinstance(unit, Step) else unit.anchor for unit in fuse(program_of(step)).units]
    primitives = [step.primitive for step in steps if step and isinstance(step.primitive, Collective | ConvWeightGrad)]
    assert [getattr(item, "phase", "gradient") for item in primitives] == ["gradient", "start"] * 3 + ["finish"] * 3


def test_a_compiled_step_asks_whether_a_parameter_is_used_elsewhere():
    dist.init_process_group("nccl")
    model = DistributedDataParallel(scenarios.Branches(), find_unused_parameters=True)
    step = minidl.compile(lambda: model(0).backward())
    for _ in range(3):
        step()
    assert model.module.weights[3].grad is None and "tolist()" in minidl.tracing.explain(step)


def test_a_backend_with_no_collectives_goes_by_the_host():
    host = NumpyBackend()

    class Plain(Backend):
        name, from_host, to_host, write = "plain", host.from_host, host.to_host, host.write

        def run(self, primitive, *operands):
            assert not isinstance(primitive, Collective)
            return host.run(primitive, *operands)

    dist.init_process_group("nccl")
    with minidl.use_backend(Plain()):
        scenarios.eager_training_matches_one_process()


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("tracks", [True, False])
@pytest.mark.parametrize("dtype", [minidl.float64, minidl.bfloat16])
def test_sync_batch_norms_own_formulas_give_batch_norms_results(affine, tracks, dtype):
    dist.init_process_group("nccl")
    minidl.manual_seed(0)
    x, gradient = minidl.randn(2, 5, 3, 2, 2, 4, dtype=dtype)
    results = []
    for kind in (nn.BatchNorm3d, nn.SyncBatchNorm):
        layer, input = kind(3, affine=affine, track_running_stats=tracks, dtype=dtype), x.clone().requires_grad_()
        output = layer(input)
        output.backward(gradient)
        results.append([output, input.grad, *(item.grad for item in layer.parameters()), *layer.buffers()])
    roundings = 80 if dtype is minidl.float64 else 1  # a channel's sum; in 16 bits only the last rounding counts
    for expected, found in zip(*results, strict=True):
        assert found.dtype is expected.dtype
        assert (found - expected).abs().max() <= roundings * minidl.finfo(dtype).eps * max(1, expected.abs().max())


def test_converting_keeps_tensors_settings_and_shared_layers():
    shared = nn.BatchNorm2d(3, eps=0.5, momentum=None).eval()
    model = nn.Sequential(shared, nn.Sequential(shared, nn.InstanceNorm2d(3), nn.BatchNorm1d(2, affine=False)))
    before = model.state_dict(keep_vars=True)
    assert nn.SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert [type(layer) for layer in model[1]] == [nn.SyncBatchNorm, nn.InstanceNorm2d, nn.SyncBatchNorm]
    assert model[0] is model[1][0] and (model[0].eps, model[0].momentum, model[0].training) == (0.5, None, False)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)
    assert type(nn.SyncBatchNorm.convert_sync_batchnorm(shared)) is nn.SyncBatchNorm


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("size", [0, 1, 2, 6, 11])
def test_the_sampler_deals_as_pytorchs_does(size, drop_last):
    from torch.utils.data import DistributedSampler as Oracle

    for rank in range(3):
        ours, theirs = (kind(range(size), 3, rank, False, 0, drop_last) for kind in (DistributedSampler, Oracle))
        assert list(ours) == list(theirs) and len(ours) == len(theirs)


def test_shuffled_shares_cover_the_data_change_with_the_epoch_and_resume():
    samplers = [DistributedSampler(range(11), 3, rank) for rank in range(3)]
    first = [list(sampler) for sampler in samplers]
    assert {index for share in first for index in share} == set(range(11)) and list(samplers[0]) == first[0]
    samplers[0].set_epoch(1)
    second = list(samplers[0])
    assert second != first[0]
    loader, resumed = (
        DataLoader(range(11), 1, sampler=item) for item in (samplers[0], DistributedSampler(range(11), 3, 0))
    )
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert [batch.item() for batch in resumed] == second[1:]
