"""Python's copy of a header is the compiler's, and values reach the members that they name."""

import contextlib
import struct
from typing import NamedTuple

import numpy as np
import pytest

from minidl.core.dtypes import float16, float32
from minidl_cupy.device.cubins import CompileError
from minidl_cupy.device.headers import HEADER_FOLDER, Array, Scope, declarations, include
from minidl_cupy.device.kernel import Fields, Kernel, Launch, Pointer, TensorMap, pack, rebind
from minidl_cupy.kernels.conv.dispatch import candidate_plans
from tests.emulator import AMPERE, HOPPER, emulated_device
from tests.minidl_cupy.kernels.conv.drawn import draw_problem

EVERY_HEADER = sorted(path.relative_to(HEADER_FOLDER).as_posix() for path in HEADER_FOLDER.rglob("*.cuh"))
CODE = declarations("""
#include <kernels/kit/common.cuh>
namespace outer::inner {
constexpr int SIDE = 7, AREA = SIDE * SIDE / 2;  // a comment; with { marks
struct alignas(16) Small { u16 values[3]; u8 flag; };
template <class T, int COUNT, bool WIDE> struct Probe {
  static constexpr int THREADS = WIDE && COUNT > 2 ? 2 * WARP : !WIDE ? WARP : 1, MIN_BLOCKS = 1;
  static DEVICE int twice(int value) { if (value) { return 2 * value; } return 0; }
  struct Params {
    const T *first, *second;
    Small smalls[COUNT];
    Choose<WIDE, i64, Compute<T>> number;
    FastDivmod divisor;
    char table[2][AREA];
  };
  static DEVICE void run(const Params&) {}
};
}
""").outer.inner
PROBE = CODE.Probe(T=float16, COUNT=2, WIDE=False)
SMALL = Fields(values=[1, 2], flag=True)
PARAMS = Fields(first=Pointer("a", 4), second=Pointer(None), smalls=[SMALL], number=1.5, divisor=8, table=[(), [5]])


def compile_on_the_cpu(source):
    """Raises CompileError. The kernel does nothing, so it is the declarations that are compiled."""
    empty = "struct Empty { static constexpr int THREADS = 1; struct Params {}; static void run(const Params&) {} };"
    emulated_device().prepare([Kernel("empty", declarations(source + empty).Empty)])


def conditions_on(scope):
    """C++ conditions on its size and its members' places, and on those of the structs inside."""
    yield f"sizeof({scope}) == {scope.size} && alignof({scope}) == {scope.alignment}"
    for name, (offset, declared) in scope.members.items():
        yield f"__builtin_offsetof({scope}, {name}) == {offset} && sizeof({scope}::{name}) == {declared.size}"
        while isinstance(declared, Array):
            declared = declared.element
        if isinstance(declared, Scope):
            yield from conditions_on(declared)
        elif declared.name != "void*":
            yield f"same_type<Element<decltype({scope}::{name})>::Type, {declared.name}>"


def test_the_compiler_lays_out_every_kernels_params_and_shared_memory_as_python_does():
    generator, operations = np.random.default_rng(0), {PROBE}
    for gpu in (HOPPER, HOPPER, AMPERE) * 25:
        for plan in candidate_plans(draw_problem(generator, 1e9), gpu):
            operations.update(launch.kernel.operation for launch in plan.launches)
    by_template = {}
    for operation in sorted(operations, key=str):
        by_template.setdefault(operation.name.partition("<")[0], []).append(operation)
    assert len(by_template) >= 16
    conditions = set()
    for operation in (operation for found in by_template.values() for operation in (*found[:2], *found[-2:])):
        conditions.update(conditions_on(operation.Params), [f"{operation}::THREADS == {operation.THREADS}"])
        for name in ("SharedStorage", "FpropDgradStorage", "WgradStorage"):
            with contextlib.suppress(AttributeError):
                conditions.update(conditions_on(getattr(operation, name)))
    assert sum("Storage" in condition for condition in conditions) > 10
    helpers = """
        template <class T> struct Element { using Type = T; };
        template <class T, int COUNT> struct Element<T[COUNT]> : Element<T> {};
    """
    checks = "".join(f"static_assert({condition});\n" for condition in sorted(conditions))
    compile_on_the_cpu(include(*EVERY_HEADER) + PROBE.sources[0] + helpers + checks)


@pytest.mark.parametrize("step", [1, -1])
def test_all_families_can_be_included_together(step):
    compile_on_the_cpu(include(*EVERY_HEADER[::step]))


def test_a_kernel_whose_params_python_misreads_does_not_compile():
    source = "struct Odd { struct Params { int a;\n#if 0\nint b;\n#endif\n}; static void run(const Params&) {} };"
    with pytest.raises(CompileError, match="Python misreads Params"):
        emulated_device().prepare([Kernel("odd", declarations(include("kernels/kit/common.cuh") + source).Odd)])


def test_constants_and_spellings():
    assert (CODE.AREA, PROBE.THREADS, CODE.Probe(float32, 3, True).THREADS) == (24, 32, 64)
    assert PROBE.name == "outer::inner::Probe<half, 2, false>" and CODE.evaluate("Probe<half, 2, false>") == PROBE


def test_values_go_where_their_names_say_and_arrays_are_filled_up_with_zeros():
    expected = struct.pack("=16x3HB25xfiIi24xb23x", 1, 2, 0, 1, 1.5, 8, 1, 3, 5)
    assert pack(PROBE.Params, Fields(reversed(PARAMS.items()))) == (expected, ((0, Pointer("a", 4)),))


def test_a_named_tuple_is_read_by_name_after_rebinding_too():
    class Small(NamedTuple):
        flag: bool
        unrelated: str
        values: list[int]

    launch = Launch(Kernel("probe", PROBE), (1,), 32, Fields(PARAMS, smalls=[Small(True, "", [1, 2])]))
    moved = rebind(launch, {"a": Pointer("b", 16)}).packed
    assert moved == (pack(PROBE.Params, PARAMS).template, ((0, Pointer("b", 20)),))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"third": 1}, TypeError, r"Params has the members \['first'.*got \[.*'third'\]"),
        ({"smalls": [Fields(flag=1)]}, TypeError, r"Small has the members \['values', 'flag'\], got \['flag'\]"),
        ({"smalls": [SMALL] * 3}, ValueError, "smalls has room for 2 elements, got 3"),
        ({"smalls": [Fields(SMALL, flag=256)]}, ValueError, "flag is declared as u8, got 256"),
        ({"number": Pointer("a")}, ValueError, "number is declared as float, got Pointer"),
        ({"first": TensorMap(Pointer("a"), float16, (), (), (), (), 0)}, ValueError, "first is declared as void"),
    ],
)
def test_a_value_that_does_not_fit_its_declaration_is_refused(change, error, words):
    with pytest.raises(error, match=words):
        pack(PROBE.Params, Fields(PARAMS, **change))


@pytest.mark.parametrize("given", [{"T": float16, "COUNT": 2}, {"T": float16, "WIDE": True, "COUNT": 2}])
def test_template_arguments_must_have_the_declared_names(given):
    with pytest.raises(TypeError, match=r"Probe takes \['T', 'COUNT', 'WIDE'\]"):
        CODE.Probe(**given)


@pytest.mark.parametrize("member", ["int a = 1;", "const int& a;", "union { int a; float b; };", "int a : 3;"])
def test_a_member_that_is_not_plain_data_is_refused(member):
    with pytest.raises(TypeError, match="not plain data"):
        declarations(f"struct Odd {{ {member} }};").Odd.members  # noqa: B018
