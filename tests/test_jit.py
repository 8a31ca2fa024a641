import pytest

import minidl


@pytest.mark.parametrize(
    "mark", [minidl.jit.unused, minidl.jit.export, minidl.jit.ignore, minidl.jit.ignore(drop=True)]
)
def test_decorators_leave_a_function_as_it_is(mark):
    assert mark(len) is len


def test_nothing_is_scripted_or_traced_even_under_compile():
    @minidl.compile
    def flags(x):
        return x + minidl.jit.is_scripting() + minidl.jit.is_tracing()

    assert flags(minidl.zeros(())).item() == 0


@pytest.mark.parametrize("name", ["script", "trace", "load", "ScriptModule"])
def test_the_rest_is_reported_as_missing(name):
    with pytest.raises(AttributeError, match="minidl does not implement it"):
        getattr(minidl.jit, name)


def test_type_hints_change_nothing():
    class Layer:
        size: minidl.jit.Final[int] = minidl.jit.annotate(int, 3)

    assert Layer.size == 3
