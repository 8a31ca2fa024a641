"""A chain of groups as the struct that rows.cuh calls a Body.

It runs the groups one after the other, as separate kernels would, but with registers in the place of memory.
"""

from collections.abc import Container, Sequence

from minidl.core.dtypes import compute_dtype
from minidl.core.program import Value
from minidl.fusion import Access, Expression, Group, Reduction
from minidl_cupy.compiler.codegen.body import (
    COORDINATE,
    Arrays,
    Block,
    BodyWriter,
    Name,
    Struct,
    indent,
    reducer_path,
    reducer_type,
    register_type,
)
from minidl_cupy.compiler.codegen.domain import Domain
from minidl_cupy.device.headers import c_type


class RowWriter(BodyWriter):
    """The domain's fixed dims number the rows, and its swept ones are a row. `private` values are not stored."""

    def __init__(self, domain: Domain, arrays: Arrays, private: Container[Value], sums: Sequence[Reduction]) -> None:
        super().__init__(domain, arrays)
        self.private, self.sums = private, sums
        self.row = self.addressing.split(domain.fixed, COORDINATE, "row")
        self.fetching = [*self.row, *self.fetching]
        self.prefetching = list(self.fetching)
        self.lines = list(self.row)
        self.held: dict[Access, str] = {}  # vectors in registers, of one element if it is the same along the row

    def define(self, access: Access, source: str, is_fixed: bool, block: Block, exact: bool = False) -> None:
        super().define(access, source, False, block, exact)  # the C++ compiler finds what a row's lanes share

    def take(self, access: Access, block: Block) -> None:
        """What differs between rows is fetched at the start. The rest is loaded where it is used, from the cache."""
        array = self.arrays[access.value]
        strides = array.strides_in(access.axes, self.domain.rank)
        is_one = not self.domain.varies(strides)
        count, source = "1" if is_one else "COUNT", self.held.get(access)
        if source is None:
            source = (place := self.addressing.source(array, strides)).load(count)
            if any(strides[dim.axis] for dim in self.domain.fixed) or not (is_one or self.domain.fixed):
                lanes = f"Bits<{count}>" if array.is_packed else f"Vector<{c_type(array.dtype)}, {count}>"
                member = self.fetch(lanes, source).removeprefix("fetched")
                self.prefetch(place, strides)
                source = self.held[access] = f"fetched[{0 if is_one else 'step'}]{member}"
        self.take_lanes(access, source, block)
        if is_one:
            self.names[access] = Name(self.names[access].text.replace("[i]", "[0]"), array.dtype, False)

    def write(self, expression: Expression, block: Block, is_finale: bool) -> None:
        for access in expression.loads:
            self.take(access, block)
        for node in expression.nodes:
            self.compute(node, block)
        for access in expression.stores:
            array, lanes, name = self.arrays[access.value], self.gathered(access, block), self.new_name()
            size, step = ("1", "") if is_finale else ("COUNT", "[step]")
            self.lines.append(f"Vector<{c_type(array.dtype)}, {size}> {name}{'' if is_finale else '[STEPS]'};")
            block.after.append(f"{name}{step} = {lanes};")
            self.held[access] = name + step
            if access.value not in self.private:
                store = self.addressing.store(array, array.strides_in(access.axes, self.domain.rank), name + step)
                block.after.append(f"if (team.place == 0) {store}" if is_finale else store)

    def add_group(self, group: Group, reduces_rows: bool) -> None:
        self.names.clear()
        block, reducers = Block(self.addressing.split(self.domain.swept, COORDINATE)), self.new_name()
        self.write(group.body, block, False)
        for number, reduction in enumerate(group.reductions):
            dtype = compute_dtype(reduction.primitive.dtype)
            operand, name = self.operand(reduction.operand, dtype), self.new_name()
            if reduces_rows:
                block.lanes.append(
                    f"{reducers}{reducer_path(number, len(group.reductions))}.add({{{operand}}}, at + i, 0);"
                )
            else:
                block.before.append(f"Vector<{register_type(dtype)}, COUNT> {name};")
                block.lanes.append(f"{name}[i] = {operand};")
                path = reducer_path(self.sums.index(reduction), len(self.sums))
                block.after.append(f"sums[step]{path}.add({name}, at, 1);")
        if reduces_rows:
            self.lines += [f"{reducer_type(group.reductions, '1')} {reducers};", f"{reducers}.clear();"]
        position = "const Index at = team.position(step);"
        self.lines += ["EACH_STEP if (team.has(step)) {", *indent([position, *block.lines()]), "}"]
        if reduces_rows:
            self.add_finale(group, reducers)

    def add_finale(self, group: Group, reducers: str) -> None:
        self.names.clear()
        self.storing, merged = Block(["constexpr int COUNT = 1;"]), self.new_name()
        self.lines.append(f"const auto {merged} = team.merged({reducers}.summary());")
        self.take_summaries(group.reductions, merged)
        self.write(group.finale, self.storing, True)
        self.lines += ["if (team.has_row) {", *indent(self.storing.lines()), "}"]

    def finish(self, *constants: str) -> Struct:
        lines = [
            f"using ColumnSums = {reducer_type(self.sums, 'COUNT')};",
            f"struct Fetched {{ {' '.join(self.fetched)} }};",
            "static DEVICE Fetched fetch(const SELF& body, Index row, Index at) {",
            *indent(["Fetched fetched;", *self.fetching, "return fetched;"]),
            "}",
            "static DEVICE void prefetch(const SELF& body, Index row, Index at) {",
            *indent(self.prefetching),
            "}",
            "static DEVICE void run(const SELF& body, const Team<COUNT>& team, Index row,",
            "                       const Fetched (&fetched)[STEPS], ColumnSums (&sums)[STEPS]) {",
            *indent(self.lines),
            "}",
        ]
        return self.struct(constants, lines)
