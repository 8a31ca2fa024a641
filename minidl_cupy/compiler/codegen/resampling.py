"""`Resample` as a node of a generated kernel, by resampling.cuh."""

from minidl.core.dtypes import compute_dtype
from minidl.core.geometry import MAX_SPATIAL_RANK
from minidl.core.primitives import Resample
from minidl.fusion import Computed
from minidl_cupy.compiler.codegen.domain import Addressing
from minidl_cupy.compiler.codegen.indexed import Locate, node_strides
from minidl_cupy.device.headers import c_type

HEADER = "compiler/codegen/resampling.cuh"
_MOST_UNROLLED_ON_AN_AXIS = 4  # more taps are counted at run time
_MOST_UNROLLED = 9  # more loads in flight would spill beside a reduction


def spell_resample(node: Computed, locate: Locate, addressing: Addressing) -> tuple[str, str]:
    """The type of all lanes of a step, and the call that gives them."""
    assert isinstance(node.primitive, Resample)
    members, (source, *tables) = addressing.members, map(locate, node.tables)
    strides, *positions = node_strides(node, locate, addressing.domain.rank)
    wide, room = c_type(compute_dtype(source.dtype)), _MOST_UNROLLED
    axes: list[str] = []
    for position, index, weight in reversed(list(zip(positions, tables[::2], tables[1::2], strict=True))):
        taps, columns = index.shape[0], []
        unroll = min(taps, _MOST_UNROLLED_ON_AN_AXIS, room)
        room //= unroll
        for table in (index, weight):
            between_taps, between_outputs = (members.index("stride", stride) for stride in table.layout.strides)
            columns += [f"{members.tensor(table)} + ({addressing.offset(position)}) * {between_outputs}", between_taps]
        count = str(taps) if taps == unroll else members.add("int", "taps", taps)
        axes.insert(0, f"AxisTaps<{wide}, Index, {unroll}>{{{', '.join(columns)}, {count}}}")
    read = addressing.load(source, strides, tuple(source.layout.strides[axis] for axis in node.primitive.axes))
    arguments = [
        *["NoAxis{}"] * (MAX_SPATIAL_RANK - len(axes)),
        *axes,
        f"[&](SourceCell<Index> cell) {{ return {read}; }}",
    ]
    return f"Vector<{wide}, COUNT>", f"resample<{wide}, COUNT, Index>({', '.join(arguments)})"
