"""Every public function and method gives PyTorch's values, dtypes, gradients and kinds of error on drawn input."""

import re
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import minidl
from minidl.ops.methods import TensorMethods
from tests.ops.cases import CASES
from tests.ops.drawing import Draw
from tests.ops.oracle import compare
from tests.versions import marking_mended

METHODS = {name for name in dir(TensorMethods) if name not in vars(object) or name in CASES}
METHODS -= {"__annotations__", "__dict__", "__module__", "__weakref__", "__firstlineno__", "__static_attributes__"}


def forms(name):
    """The ways to call `name`: as a function, as a method, and in place."""

    def function(library, *args, **kwargs):
        return getattr(library, name)(*args, **kwargs)

    def method(library, first, *args, **kwargs):
        if name == "where":
            first, args = args[0], (first, args[1])
        member = getattr(first, name)
        result = member(*args, **kwargs) if callable(member) else member
        return list(result) if name == "__iter__" else result

    def in_place(library, first, *args, **kwargs):
        assert getattr(first, f"{name}_")(*args, **kwargs) is first
        return first

    present = [name in minidl.ops.__all__, name in METHODS, f"{name}_" in METHODS and f"{name}_" not in CASES]
    return [form for form, exists in zip((function, method, in_place), present, strict=True) if exists]


@pytest.mark.parametrize("name", marking_mended(CASES, "trace"))
def test_agrees_with_pytorch(backend, name):
    compiles_kernels = backend.device_type != "cpu"
    ways, accepted = forms(name), 0
    for number in range(4 * settings().max_examples):
        draw = Draw(f"{name} {number}", modest=compiles_kernels, specials=CASES[name].specials)
        arguments, form = CASES[name].arguments(draw), ways[number % len(ways)]
        try:
            accepted += compare(form, *arguments, gradients=CASES[name].gradients and not draw.special)
        except BaseException as error:
            error.add_note(f"as {form.__name__}, draw {number}: {arguments}")
            raise
        if accepted == (2 if compiles_kernels else settings().max_examples):
            return
    pytest.fail(f"PyTorch accepted only {accepted} of the drawn calls")


def test_every_public_name_has_a_case():
    """In the table, or by name in a neighbouring test, for those whose results no table can state."""
    neighbours = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    covered = {*CASES, *(f"{name}_" for name in CASES), *re.findall(r"\.(\w+)", neighbours)}
    assert {*minidl.ops.__all__, *METHODS} - covered == set()


def test_every_public_name_is_pytorchs():
    assert [name for name in minidl.ops.__all__ if not hasattr(torch, name)] == []
    assert [name for name in METHODS if not hasattr(torch.Tensor, name)] == []
