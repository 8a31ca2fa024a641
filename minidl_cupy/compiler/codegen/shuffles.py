"""The reshape that ends a shuffle as a node of a generated kernel, by shuffles.cuh."""

from minidl.fusion import Computed
from minidl.fusion.shuffles import merged_axes
from minidl_cupy.compiler.codegen.domain import Addressing
from minidl_cupy.compiler.codegen.indexed import Locate, node_strides
from minidl_cupy.device.headers import c_type

HEADER = "compiler/codegen/shuffles.cuh"


def spell_shuffle(node: Computed, locate: Locate, addressing: Addressing) -> tuple[str, str]:
    """The type of all lanes of a step, and the call that gives them."""
    members, source, terms = addressing.members, locate(node.tables[0]), []
    runs = merged_axes(node.tables[0], node.result.value.spec.shape) or ()
    for run, position in zip(runs, node_strides(node, locate, addressing.domain.rank), strict=True):
        arguments = [addressing.lane_offset(position)]
        for axis in reversed(run):
            arguments.append(members.index("stride", source.layout.strides[axis]))
            if axis != run.start:
                arguments.append(members.size(source.shape[axis], None))
        terms.append(f"merged_offset<Index>({', '.join(arguments)})")
    call = f"load_lanes<COUNT>({members.tensor(source)}, [&](int i) {{ return {' + '.join(terms)}; }})"
    return f"Vector<{c_type(source.dtype)}, COUNT>", call
