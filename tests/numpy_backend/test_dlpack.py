import numpy as np
import pytest
import torch

import minidl
from minidl.core import dtypes


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_dtype_crosses_to_and_from_pytorch_with_no_copy(dtype):
    theirs = torch.zeros(3, 2, dtype=getattr(torch, dtype.name)).T
    ours = minidl.from_dlpack(theirs)
    back = torch.from_dlpack(ours)
    ours[1, 2] = 1
    assert ours.dtype is dtype
    assert (back.dtype, back.data_ptr(), back.stride()) == (theirs.dtype, theirs.data_ptr(), theirs.stride())
    assert theirs.tolist() == [[0, 0, 0], [0, 0, 1]]


def test_bfloat16_crosses_in_an_unversioned_capsule():
    ours = minidl.tensor([1.5, -2], dtype=minidl.bfloat16, device="cpu")
    assert torch.equal(torch.from_dlpack(ours.__dlpack__()), torch.tensor([1.5, -2], dtype=torch.bfloat16))


def test_a_true_uint16_is_not_taken_for_bfloat16():
    with pytest.raises(TypeError, match="uint16"):
        minidl.from_dlpack(np.zeros(2, np.uint16))


def test_memory_that_its_owner_marks_read_only_is_never_written():
    array = np.zeros(3)
    array.flags.writeable = False
    with pytest.raises((BufferError, RuntimeError, ValueError), match=r"read-?only"):
        minidl.from_dlpack(array).fill_(1)
    assert not array.any()
