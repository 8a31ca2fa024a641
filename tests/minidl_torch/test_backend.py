"""`torch.compile(model, backend="minidl")` has the effects of eager PyTorch."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import minidl_torch
from minidl_torch import execution, internals, region
from minidl_torch.execution import lowering, routine, segments, stash
from tests.minidl_torch.twins import (
    Network,
    assert_agree,
    assert_same_state,
    assert_same_step,
    compiled,
    gradients,
    images,
    strictly,
    twins,
)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=["first", "last"])
def test_a_step_agrees_and_autograd_takes_its_gradients_with_no_copy(place, memory_format):
    ours, theirs = twins(Network(head=nn.Tanh()).to(memory_format=memory_format), place)
    addresses = {}
    for parameter in ours.parameters():
        parameter.register_hook(lambda gradient, key=parameter: addresses.update({key: gradient.data_ptr()}))
    assert_same_step(strictly(ours), ours, theirs, images(place).contiguous(memory_format=memory_format))
    for parameter in ours.parameters():
        assert parameter.grad.data_ptr() == addresses[parameter] and parameter.grad.stride() == parameter.stride()


def test_results_that_are_still_held_survive_later_replays(card, monkeypatch):
    monkeypatch.setattr(routine, "FULL_CREDIT", 2 * routine.COST_OF_A_MISS)  # staged from the second step on
    for module in (lowering, segments, stash):  # so that this small model has large tensors too, and many segments
        monkeypatch.setattr(module, "SMALL_BYTES", 1024)
    monkeypatch.setattr(segments, "LEAST_REPLAYED_SLACK_BYTES", 0)
    monkeypatch.setattr(stash, "LEAST_REPLAYED_BUNDLE_BYTES", 0)
    ours, theirs = twins(Network(), card)
    run, kept = compiled(ours, mode="reduce-overhead"), []
    for _ in range(4):
        first, second = images(card), images(card)
        for model in (run, theirs):
            model.zero_grad()
            outputs = [model(first), model(second)]
            outputs[1].sin().sum().backward()
            outputs[0].sum().backward(retain_graph=True)
            outputs[0].cos().sum().backward()
            kept.append([*(output.detach() for output in outputs), *gradients(model)])
    for pair in zip(kept[::2], kept[1::2], strict=True):
        assert_agree(*pair)
    assert_same_state(ours, theirs)


def test_the_kernels_of_forward_and_backward_compile_in_one_batch(card, monkeypatch):
    runner, batches = execution.card_of(card), []
    preparing = runner.preparing
    monkeypatch.setattr(runner, "preparing", lambda: batches.append(0) or preparing())
    ours, theirs = twins(Network(), card)
    assert_same_step(strictly(ours), ours, theirs, images(card))
    assert len(batches) == 1


def test_batches_may_change_in_size_and_few_translations_are_kept(place, monkeypatch):
    translate, sizes = region.translate, []
    monkeypatch.setattr(region, "MAX_TRANSLATIONS", 2)
    monkeypatch.setattr(region, "translate", lambda *arguments: sizes.append(count) or translate(*arguments))
    ours, theirs = twins(Network(), place)
    run = strictly(ours)
    for count in (4, 3, 6, 3, 2, 3, 6):
        assert_same_step(run, ours, theirs, images(place, count))
    assert sizes[::2] == [4, 3, 6, 2, 6]


def test_sizes_and_numbers_may_be_symbolic_from_the_start(place):
    def function(x, count, scale):
        return (x[:, 1:].flatten(1) * scale).sum(1) / x.shape[2] + count, x.shape[0] * count

    run = compiled(function, dynamic=True)
    for shape, count, scale in [((2, 3, 4), 5, 0.5), ((5, 4, 7), 3, 1.5)]:
        x = torch.randn(shape, device=place, requires_grad=True)
        (result, number), (expected, expected_number) = run(x, count, scale), function(x, count, scale)
        assert number == expected_number
        assert_agree(result, expected)
        assert_agree(*[torch.autograd.grad(each.square().sum(), x) for each in (result, expected)])


def test_code_after_a_graph_break_may_rely_on_strides(place):
    @torch.compiler.disable
    def outside(x):
        return x.view(-1).flip(0).view(x.shape)

    ours, theirs = twins(Network(outside), place)
    assert_same_step(strictly(ours), ours, theirs, images(place))


def test_frozen_layers_keep_their_statistics_and_get_no_gradient(place):
    ours, theirs = twins(Network(), place)
    for model in (ours, theirs):
        model.norm.eval().requires_grad_(False).running_var.fill_(2)
    assert_same_step(strictly(ours), ours, theirs, images(place))


def test_autocast_and_a_grad_scaler_train_and_skip_a_step_that_overflows(place):
    ours, theirs = twins(Network(), place)
    start, x, labels = copy.deepcopy(ours), images(place), torch.tensor([0, 4, 2, 1], device=place)
    changes = []
    for model in (strictly(ours), theirs):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
        scaler = torch.amp.GradScaler(place.type, 2.0**30, backoff_factor=2.0**-22)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast(place.type, torch.float16):
                logits = model(x)
            scaler.scale(F.cross_entropy(logits.float(), labels)).backward()
            scaler.step(optimizer)
            scaler.update()
        assert logits.dtype is torch.float16 and scaler.get_scale() == 2.0**8
        changes.append([new - old for new, old in zip(model.parameters(), start.parameters(), strict=True)])
    assert_agree(*changes, eps=16 * torch.finfo(torch.float16).eps)  # each value is rounded about so many times


def test_dropout_follows_pytorchs_seed(place):
    run, x = strictly(lambda x: F.dropout(x, 0.25)), torch.ones(4096, device=place)
    torch.manual_seed(1)
    first, second = run(x), run(x)
    torch.manual_seed(1)
    assert torch.equal(run(x), first) and not torch.equal(first, second)
    assert abs(float((first == 0).float().mean()) - 0.25) < 5 * (0.25 * 0.75 / 4096) ** 0.5


@pytest.mark.parametrize("where", ["inside", "outside", "reentrant"])
def test_a_checkpoint_recomputes_the_same_dropout(place, where):
    def block(x):
        return F.dropout(x, 0.5) * x

    x = torch.ones(256, device=place, requires_grad=True)
    if where == "inside":
        result = compiled(lambda x: checkpoint(block, x, use_reentrant=False))(x)
    else:
        result = checkpoint(strictly(block), x, use_reentrant=where == "reentrant")
    result.sum().backward()
    assert torch.equal(x.grad, 2 * result) and 0 < result.count_nonzero() < 256


def test_a_users_function_keeps_its_own_backward(place):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return -gradient * ctx.saved_tensors[0]

    ours, theirs = twins(Network(lambda x: Reversed.apply(x)), place)
    assert_same_step(strictly(ours), ours, theirs, images(place))


def test_compiled_autograd_can_run_what_was_saved_for_it(place):
    ours, theirs = twins(Network(nn.MaxPool2d(3, 1, 1)), place)
    x = images(place)
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled(lambda: ours(x).square().sum().backward())()
    theirs(x).square().sum().backward()
    assert_same_state(ours, theirs)


def test_hooks_on_modules_and_on_saved_tensors_run(place):
    ours, theirs = twins(Network(), place)
    features = []
    for model in (ours, theirs):
        model.second.register_forward_hook(lambda module, inputs, output: features.append(output) or output + 1)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.contiguous().cpu(), lambda x: x.to(place)):
        assert_same_step(compiled(ours), ours, theirs, images(place))
    assert_agree(*features)
    assert features[0].stride() == features[1].stride()


def test_writes_and_views_reach_the_callers_tensors(place):
    def function(a, b):
        a.mul_(2)
        total = a + b
        return a.T, total, total[1:, ::2], (b * 3)[0].expand(2, 4)

    run = compiled(function)
    for aliased in (False, True):
        memory = torch.randn(2, 4, 4, device=place)
        outcomes = []
        for each, own in ((run, memory.clone()), (function, memory)):
            results = each(own[0], own[0].T if aliased else own[1])
            results[0].add_(1)
            results[1].neg_()
            outcomes.append([own, *results])
        assert_agree(*outcomes)
        assert [x.stride() for x in outcomes[0]] == [x.stride() for x in outcomes[1]]


def test_a_weight_that_is_written_before_backward_is_an_error(place):
    layer = nn.Linear(3, 3, device=place)
    result = strictly(layer)(torch.ones(2, 3, device=place, requires_grad=True))
    with torch.no_grad():
        layer.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_inference_mode_and_threads_share_one_compiled_model(place):
    model = Network().to(place).eval()
    run, batches = compiled(model, mode="reduce-overhead"), [images(place) for _ in range(12)]

    @torch.inference_mode()
    def infer(x):
        return run(x)

    infer(batches[0])
    with ThreadPoolExecutor(3) as pool:
        assert_agree(list(pool.map(infer, batches)), [model(x).detach() for x in batches])


def test_distributed_data_parallel_cuts_the_graph_at_its_buckets(place, tmp_path):
    ours, theirs = twins(Network(head=nn.Sequential(nn.Linear(3, 520), nn.Linear(520, 520), nn.Tanh())), place)
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        run = strictly(nn.parallel.DistributedDataParallel(ours, bucket_cap_mb=1))
        graphs = torch._dynamo.utils.counters["aot_autograd"]["ok"]
        for _ in range(2):
            assert_same_step(run, ours, theirs, images(place))
        assert torch._dynamo.utils.counters["aot_autograd"]["ok"] > graphs + 1
    finally:
        dist.destroy_process_group()


def test_tf32_switches_count_at_each_call_and_each_for_its_own_products(card):
    """TF32 has 10 bits of fraction, and so takes 1 + 2^-12 for 1."""
    if not execution.card_of(card).engine.device.properties.has.tf32:
        pytest.skip("needs a card with TF32")
    x, filters = torch.full((1, 16, 8, 8), 1 + 2.0**-12, device=card), torch.ones(16, 16, 3, 3, device=card)
    left, right = torch.full((32, 32), 1 + 2.0**-12, device=card), torch.ones(32, 32, device=card)
    run, backends = strictly(lambda: (F.conv2d(x, filters), left @ right)), torch.backends

    def rounded():
        return [float(result.flatten()[0]) % 1 == 0 for result in run()]

    assert rounded() == [False, False]
    backends.cudnn.allow_tf32 = True
    assert rounded() == [True, False]
    backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision = "ieee", "tf32"
    try:
        assert rounded() == [False, True]
    finally:
        backends.cudnn.allow_tf32, backends.cuda.matmul.fp32_precision = False, "none"


def test_the_same_bits_come_with_the_deterministic_switch_and_without(place):
    model, x = Network().to(place), images(place)
    run = strictly(model)
    expected = torch.autograd.grad(run(x).square().sum(), model.parameters())
    torch.use_deterministic_algorithms(True)
    try:
        assert all(map(torch.equal, torch.autograd.grad(run(x).square().sum(), model.parameters()), expected))
    finally:
        torch.use_deterministic_algorithms(False)


def spectrum(x):
    return torch.fft.fft(x).abs()


def test_an_operator_that_we_lack_stays_in_pytorch_and_is_listed(place):
    ours, theirs = twins(Network(spectrum), place)
    assert_same_step(compiled(ours), ours, theirs, images(place))
    found = minidl_torch.fallbacks()
    assert {each.graph for each in found} == {"forward", "backward"}
    assert not [each for each in found if "conv" in each.operator or "norm" in each.operator]
    (magnitude,) = [each for each in found if each.operator == "aten.abs.default"]
    assert "complex64" in magnitude.reason
    assert magnitude.source == f"{__file__}:{spectrum.__code__.co_firstlineno + 1}"
    torch.compiler.reset()
    assert minidl_torch.fallbacks() == []


def test_strict_raises_and_names_the_operators():
    with pytest.raises(RuntimeError, match=r"strict.*\n.*aten._fft_r2c.default in forward at .*: minidl has no"):
        strictly(spectrum)(torch.ones(4))


def test_a_graph_may_span_devices(place):
    def function(x, host, shapes):
        return (x * 2).cpu() + host.exp(), x * host.sum() + 1, shapes.sin()

    inputs = torch.randn(4, device=place), torch.randn(4), torch.empty(3, device="meta")
    *results, meta = compiled(function)(*inputs)
    assert_agree(results, function(*inputs)[:2])
    assert meta.is_meta and any("meta" in each.reason for each in minidl_torch.fallbacks())


def test_a_size_may_depend_on_values(place):
    def function(x):
        return (x * 2)[x > 0].exp().sum() + 1

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        run = compiled(function, fullgraph=True)
        for x in torch.randn(2, 9, device=place):
            assert_agree(run(x), function(x))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "fastest"}, "no mode 'fastest'; use one of 'default', 'reduce-overhead'"),
        (
            {"options": {"triton.cudagraphs": True}},
            "no option 'triton.cudagraphs'; it has 'strict', 'cudagraphs', 'freezing'",
        ),
        ({"options": {"strict": "no"}}, "'strict' must be True or False, got 'no'"),
    ],
)
def test_an_unknown_mode_or_option_is_refused(settings, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(lambda x: x + 1, **settings)(torch.ones(1))


def test_a_missing_internal_names_itself_and_the_versions_that_work():
    with pytest.raises(ImportError, match=r"needs torch._C._gone, which PyTorch .* lacks; install PyTorch 2.11"):
        internals.internal("_C._gone")
