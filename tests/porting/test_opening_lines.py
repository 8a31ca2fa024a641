"""Names that scripts use around their model: to choose a device, set threads, wrap tensors and exchange memory."""

import pytest
import torch
from torch.utils import dlpack as torch_dlpack

import minidl
from minidl.core.errors import ShapeError
from minidl.utils import dlpack


def test_the_accelerator_is_the_card_if_there_is_one():
    expected = minidl.device("cuda") if minidl.cuda.is_available() else None
    assert minidl.accelerator.current_accelerator() == expected
    assert minidl.accelerator.is_available() == (minidl.accelerator.device_count() > 0) == (expected is not None)


def test_the_default_device_is_the_current_backends(backend):
    minidl.set_default_device(None)
    assert minidl.ones(1).device == minidl.get_default_device() == minidl.device("cpu")
    minidl.set_default_device(backend.device_type)
    assert minidl.current_backend() is backend and minidl.ones(1).device == minidl.get_default_device()


def test_the_count_of_threads_is_set_in_blas():
    threadpoolctl = pytest.importorskip("threadpoolctl")
    if not threadpoolctl.ThreadpoolController().select(user_api="blas").info():
        pytest.skip("this NumPy's BLAS cannot be controlled")
    with threadpoolctl.threadpool_limits(1):
        assert minidl.get_num_threads() == 1
        minidl.set_num_threads(2)
        assert minidl.get_num_threads() == 2
        with pytest.raises(RuntimeError, match="1 or more, got 0"):
            minidl.set_num_threads(0)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_variable_is_a_new_leaf_on_the_same_memory(requires_grad):
    def facts(library):
        source = library.ones(2, requires_grad=True) * 2
        wrapped = library.autograd.Variable(source, requires_grad=requires_grad)
        source.data.fill_(5)
        kinds = [isinstance(item, library.autograd.Variable) for item in (source, 1)]
        return wrapped.tolist(), wrapped.requires_grad, wrapped.is_leaf, kinds

    assert facts(minidl) == facts(torch)


def test_the_states_of_all_cards_bring_back_the_same_draws(backend):
    states, drawn = minidl.cuda.get_rng_state_all(), minidl.rand(3).tolist()
    minidl.cuda.set_rng_state_all(states)
    assert minidl.rand(3).tolist() == drawn


def test_layers_can_be_imported_from_nn_modules():
    from minidl.nn.modules import Conv2d, Module

    assert (Conv2d, Module) == (minidl.nn.Conv2d, minidl.nn.Module)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bare_capsules_cross_both_ways_and_only_once(backend, dtype):
    if backend.device_type == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    theirs = torch.zeros(3, dtype=getattr(torch, dtype), device=backend.device_type)
    capsule = torch_dlpack.to_dlpack(theirs)
    ours = dlpack.from_dlpack(capsule)
    assert ours.tolist() == [0, 0, 0] and ours.dtype is getattr(minidl, dtype)
    assert torch_dlpack.from_dlpack(dlpack.to_dlpack(ours)).data_ptr() == theirs.data_ptr()
    with pytest.raises(TypeError, match="a capsule not used before, got PyCapsule"):
        dlpack.from_dlpack(capsule)
    ours.fill_(2)
    backend.synchronize()
    assert theirs.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda: minidl.zeros(1 << 70),
        lambda: minidl.empty(0, 1 << 40, 1 << 40),
        lambda: minidl.randn(1 << 30, 1 << 30),
        lambda: minidl.arange(1 << 62),
        lambda: minidl.ones(1).expand(1 << 40, 1 << 40),
        lambda: minidl.ones(2).repeat(1 << 59),
        lambda: minidl.ones([1] * 17),
    ],
)
def test_a_shape_past_the_limits_is_refused(make):
    with pytest.raises(ShapeError, match=r"at most (2\^59 elements|16 axes)"):
        make()


@pytest.mark.parametrize("call", [minidl.nn.Conv1d(1, 1, 1), minidl.nn.ReLU(), minidl.sum, minidl.nn.Parameter])
def test_a_pytorch_tensor_is_told_apart_from_ours(call):
    theirs = torch.ones(1, 1, 1)
    with pytest.raises(TypeError, match=r"got torch.Tensor \(convert it with minidl.as_tensor\)"):
        call(theirs)
    assert call(minidl.as_tensor(theirs)).numel() == 1


def test_a_type_that_does_not_name_the_card_means_where_new_tensors_go(backend):
    labels = minidl.ones(2)
    assert labels.type(minidl.LongTensor).device == labels.device
    with minidl.use_backend("cpu"):
        assert labels.type(minidl.LongTensor).is_cpu and labels.type(labels.type()).device == labels.device


def test_a_distribution_is_on_the_card_if_one_of_its_parameters_is(backend):
    scale = minidl.ones(2)
    assert minidl.distributions.Normal(minidl.tensor(0.0, device="cpu"), scale).sample().device == scale.device


def test_a_distribution_is_also_found_in_a_module_of_its_name():
    for name in minidl.distributions.__all__:
        assert getattr(getattr(minidl.distributions, name.lower()), name) is getattr(minidl.distributions, name)
