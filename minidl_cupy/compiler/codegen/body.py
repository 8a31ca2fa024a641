"""An expression as the C++ struct that sweeps.cuh calls a Body.

Every value is computed in its compute type and rounded to its own, as if it had been stored. A fused kernel
therefore gives the same bits as the separate ones would, apart from the order of sums.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from minidl.core.dtypes import DType, Number, compute_dtype
from minidl.core.primitives import Check, Gather, MaxPool, MaxPoolGrad, Pointwise, Reduce, Resample, Reshape
from minidl.core.program import Value
from minidl.fusion import Access, Computed, Expression, Operand, Reduction, Step
from minidl.fusion.cut import pool_overlap
from minidl.fusion.simplify import holds_exactly
from minidl_cupy.compiler.codegen import indexed, resampling, shuffles
from minidl_cupy.compiler.codegen.checks import code_of
from minidl_cupy.compiler.codegen.domain import Addressing, Domain, Source
from minidl_cupy.compiler.codegen.members import Members, operand_dtype
from minidl_cupy.compiler.layout import Array, Strides, make_layout
from minidl_cupy.device.headers import c_type
from minidl_cupy.device.kernel import Fields

Arrays = Mapping[Value, Array]

COORDINATE = "[[maybe_unused]] const Index "  # how one is declared
_REDUCERS = {
    "sum": "Fold<{0}, {1}, Adding<{0}>>",
    "prod": "Fold<{0}, {1}, Multiplying<{0}>>",
    "max": "Fold<{0}, {1}, Selecting<{0}, true>>",
    "min": "Fold<{0}, {1}, Selecting<{0}, false>>",
    "argmax": "Position<{0}, {1}, true>",
    "argmin": "Position<{0}, {1}, false>",
    "moments": "Moments<{0}, {1}>",
}
_KEEP_BITS = ("cast", "neg", "abs", "maximum", "minimum", "where")  # these only pick an operand or change its sign
_HAVE_SLOW_PATHS = {"div", "floor_div", "mod", "pow", "sqrt", "sin", "cos", "atan2"}  # which idle lanes would take
_MOST_OVERLAPPED_NODES = 7  # several rows of a longer epilogue at once would spill


class Struct(NamedTuple):
    """A struct's definition, without its name, and the values of its members."""

    text: str
    params: Fields
    headers: frozenset[str]


def locate(arrays: Arrays, operand: Operand) -> Array:
    array = arrays[operand.value]
    if operand.shape == array.shape and operand.access == Access.of(operand.value):
        return array
    strides = array.strides_in(operand.access.axes, len(operand.shape))
    spec = array.layout.spec._replace(shape=operand.shape)
    return Array(array.pointer, make_layout(spec, strides, array.layout.misalignment))


def prologue_strides(array: Array, access: Access, rank: int) -> tuple[Strides, Strides]:
    """A load under a pool's window: its strides in the pool's own domain, and those of the window's cells."""
    strides = array.strides_in(access.axes, rank)
    return strides[:2] + (0,) * (rank - 2), strides[2:]


def register_type(dtype: DType) -> str:
    return c_type(compute_dtype(dtype))


def reducer_type(reductions: Sequence[Reduction], count: str) -> str:
    if not reductions:
        return "NoReducer"
    primitive: Reduce = reductions[0].primitive
    first = _REDUCERS[primitive.op].format(register_type(primitive.dtype), count)
    return f"Both<{first}, {reducer_type(reductions[1:], count)}>" if reductions[1:] else first


def reducer_path(number: int, total: int) -> str:
    return ".second" * number + (".first" if number < total - 1 else "")


class Name(NamedTuple):
    """How lane `i` of a value is spelled. A fixed value is the same for all of a thread's steps."""

    text: str
    dtype: DType
    is_fixed: bool
    unrounded: str = ""
    vector: str = ""  # all its lanes in its own type, if it came so

    def to(self, dtype: DType) -> str:
        return self.text if compute_dtype(self.dtype) is dtype else f"to<{c_type(dtype)}>({self.text})"


@dataclass
class Block:
    """Statements on whole vectors, then a loop over lanes, then more on vectors."""

    before: list[str] = field(default_factory=list)
    lanes: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        loop = ["EACH_LANE {", *indent(self.lanes), "}"] if self.lanes else []
        return [*self.before, *loop, *self.after]


def indent(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class BodyWriter:
    def __init__(self, domain: Domain, arrays: Arrays) -> None:
        self.domain, self.arrays = domain, arrays
        self.members = Members(domain.wide)
        self.addressing = Addressing(domain, self.members)
        self.names: dict[Access, Name] = {}
        self.uniform: set[Name] = set()  # known to be the same in all lanes
        self.name_count = 0
        self.branches = False  # around a missing step, of which otherwise only the stores and sums are left out
        self.headers: set[str] = set()
        self.state = [f"Index {self.addressing.coordinates[dim.axis]};" for dim in domain.fixed]
        self.fetched: list[str] = []
        self.reducers = "NoReducer"
        self.opening = Block(self.addressing.split(domain.fixed))
        self.fetching = self.addressing.split(domain.swept, COORDINATE)
        self.storing = Block(list(self.fetching))
        self.prefetching = list(self.fetching)

    def locate(self, operand: Operand) -> Array:
        return locate(self.arrays, operand)

    def new_name(self) -> str:
        self.name_count += 1
        return f"v{self.name_count}"

    def take_lanes(self, access: Access, vector: str, block: Block) -> None:
        name, dtype = self.new_name(), access.value.spec.dtype
        block.before.append(f"const auto {name} = convert<{register_type(dtype)}>({vector});")
        self.names[access] = Name(f"{name}[i]", dtype, False)

    def take_vector(self, access: Access, vector: str, block: Block) -> None:
        """`take_lanes`, for a vector that may also be stored as it is."""
        self.take_lanes(access, vector, block)
        self.names[access] = self.names[access]._replace(vector=vector)

    def take_result(self, access: Access) -> None:
        """Makes a product's result known, from the lanes that an epilogue is given."""
        self.take_vector(access, "given", self.storing)

    def fetch(self, type_name: str, source: str) -> str:
        name = self.new_name()
        self.fetched.append(f"{type_name} {name};")
        self.fetching.append(f"fetched.{name} = {source};")
        return f"fetched.{name}"

    def prefetch(self, source: Source, strides: Strides) -> None:
        """What is broadcast stays in the cache."""
        if all(strides[dim.axis] for dim in (*self.domain.fixed, *self.domain.swept)):
            self.prefetching.append(source.prefetch())

    def load(self, access: Access, strides: Strides) -> None:
        array = self.arrays[access.value]
        source = self.addressing.source(array, strides)
        if self.domain.varies(strides):
            kind = "Held" if source.step is None else "Vector"
            lanes = "Bits<COUNT>" if array.is_packed else f"{kind}<{c_type(array.dtype)}, COUNT>"
            self.take_lanes(access, self.fetch(lanes, source.load()), self.storing)
            self.prefetch(source, strides)
        else:
            name = self.new_name()
            self.state.append(f"Vector<{register_type(array.dtype)}, COUNT> {name};")
            self.opening.before.append(f"{name} = convert<{register_type(array.dtype)}>({source.load()});")
            self.names[access] = Name(f"{name}[i]", array.dtype, True)
        if self.domain.lanes > 1 and not strides[self.domain.lane_axis or 0]:
            self.uniform.add(self.names[access])

    def define(self, access: Access, source: str, is_fixed: bool, block: Block, exact: bool = False) -> None:
        name, dtype = self.new_name(), access.value.spec.dtype
        rounding = "{}" if exact or compute_dtype(dtype) is dtype else f"rounded<{c_type(dtype)}>({{}})"
        if is_fixed:
            self.state.append(f"Vector<{register_type(dtype)}, COUNT> {name};")
            self.opening.lanes.append(f"{name}[i] = {rounding.format(source)};")
            self.names[access] = Name(f"{name}[i]", dtype, True)
        else:
            block.lanes.append(f"const {register_type(dtype)} {name} = {source};")
            self.names[access] = Name(rounding.format(name), dtype, False, name)

    def operand(self, operand: Access | Number, dtype: DType) -> str:
        return self.names[operand].to(dtype) if isinstance(operand, Access) else self.members.scalar(operand, dtype)

    def unrounded(self, operand: Access | Number, dtype: DType) -> str:
        return (isinstance(operand, Access) and self.names[operand].unrounded) or self.operand(operand, dtype)

    def compute(self, node: Computed, block: Block) -> None:
        primitive, dtype = node.primitive, node.result.value.spec.dtype
        is_fixed = all(self.names[access].is_fixed for access in node.accesses)
        is_uniform = all(self.names[access] in self.uniform for access in node.accesses)
        if isinstance(primitive, Pointwise):
            is_where = primitive.op == "where"
            types = [operand_dtype(primitive, position) for position in range(len(node.operands))]
            exact = (
                primitive.op in _KEEP_BITS
                and compute_dtype(dtype) is not dtype
                and all(
                    item.value.spec.dtype is dtype if isinstance(item, Access) else holds_exactly(dtype, item)
                    for item in node.operands[is_where:]
                )
            )
            source = f"op::{primitive.op}_({', '.join(map(self.operand, node.operands, types))})"
            self.define(node.result, source, is_fixed, block, exact)
            if exact and primitive.op in ("maximum", "minimum") and not is_fixed:
                # Rounding keeps the order, so a store may round the choice in place of its operands.
                choices = [self.unrounded(item, types[0]) for item in node.operands]
                unrounded = f"op::{primitive.op}_({', '.join(choices)})"
                self.names[node.result] = self.names[node.result]._replace(unrounded=unrounded)
            if is_uniform:
                self.uniform.add(self.names[node.result])
        elif isinstance(primitive, Check):
            self.headers.add("compiler/codegen/faults.cuh")
            values, valid = (self.names[access] for access in node.accesses)
            code = self.members.add("int", "code", code_of(primitive, values.dtype))
            block.lanes.append(f"check({values.text}, {valid.text}, {code}, {self.members.fault()});")
        elif isinstance(primitive, MaxPoolGrad):
            self.headers.add("compiler/codegen/pooling.cuh")
            claims, sums = self.fetch(*indexed.spell_pool_gradient(node, self.locate, self.addressing)), self.new_name()
            block.before.append(f"const auto {sums} = {claims}.sums();")
            self.define(node.result, f"{sums}[i]", False, block, exact=pool_overlap(primitive) == 1)
        elif isinstance(primitive, Reshape):
            self.headers.add(shuffles.HEADER)
            self.take_lanes(node.result, self.fetch(*shuffles.spell_shuffle(node, self.locate, self.addressing)), block)
        elif isinstance(primitive, Resample):
            self.headers.add(resampling.HEADER)
            sums = self.fetch(*resampling.spell_resample(node, self.locate, self.addressing))
            self.define(node.result, f"{sums}[i]", False, block)
        else:
            self.headers.add("compiler/codegen/indexed.cuh")
            operands = [self.names[access].text for access in node.accesses]
            if scattered := indexed.spell_scatter_sums(node, self.locate, self.addressing):
                block.before.append(f"const auto {(name := self.new_name())} = {scattered};")
                source = f"{name}.added_to({operands[0]}, i)"
            elif isinstance(primitive, Gather) and is_uniform:
                lanes = indexed.spell_gathered_lanes(node, operands[0], self.locate, self.addressing)
                block.before.append(f"Vector<{register_type(dtype)}, COUNT> {(name := self.new_name())};")
                block.lanes.append(f"if (i == 0) {name} = {lanes};")
                source = f"{name}[i]"
            else:
                source = indexed.spell_element(node, operands, self.locate, self.addressing)
            self.define(node.result, source, False, block)

    def pool(self, anchor: Step, prologue: Expression) -> None:
        """Makes the results of a max pool known. Its operand is computed anew for each tap."""
        assert isinstance(anchor.primitive, MaxPool)
        self.headers.add("compiler/codegen/pooling.cuh")
        tap = Block()
        for access in prologue.loads:
            array = self.arrays[access.value]
            strides, cell_strides = prologue_strides(array, access, self.domain.rank)
            if any(cell_strides) or self.domain.varies(strides):
                source = self.addressing.load(array, strides, cell_strides)
                if array.is_packed:
                    self.take_lanes(access, source, tap)
                else:
                    self.take_vector(access, source, tap)
            else:
                self.load(access, strides)
        for node in prologue.nodes:
            self.compute(node, tap)
        values, taps = map(Access.of, anchor.results)
        types_and_count = f"<{c_type(values.value.spec.dtype)}, {c_type(taps.value.spec.dtype)}, COUNT>"
        lanes = self.gathered(anchor.operands[0].access, tap)
        window = indexed.spell_window(anchor.primitive.window, values, self.addressing)
        reader = "\n      ".join(["[&](PoolCell cell) {", *indent([*tap.lines(), f"return {lanes};"]), "}"])
        pooled = self.fetch(f"Pooled{types_and_count}", f"max_pool{types_and_count}({window}, {reader})")
        self.names.clear()  # the prologue's accesses belong to another domain
        self.take_vector(values, f"{pooled}.values", self.storing)
        self.take_vector(taps, f"{pooled}.taps", self.storing)

    def take_summaries(self, reductions: Sequence[Reduction], summary: str = "given") -> None:
        """Makes the results of reductions known, from the merged summary that a finale is given."""
        for number, reduction in enumerate(reductions):
            for which, result in enumerate(reduction.results):
                source = f"{summary}{reducer_path(number, len(reductions))}.result({which})"
                self.define(result, source, False, self.storing)

    def gathered(self, access: Access, block: Block) -> str:
        """A value's lanes, as a vector of its own type."""
        value, name, dtype = self.names[access], self.new_name(), access.value.spec.dtype
        if value.vector:
            return value.vector
        block.before.append(f"Vector<{register_type(dtype)}, COUNT> {name};")
        block.lanes.append(f"{name}[i] = {value.unrounded or value.text};")
        return f"convert<{c_type(dtype)}>({name})"

    def evaluate(self, expression: Expression) -> None:
        rank, names = self.domain.rank, [node.primitive.name for node in expression.nodes]
        self.branches = len(names) > _MOST_OVERLAPPED_NODES or not _HAVE_SLOW_PATHS.isdisjoint(names)
        for access in expression.loads:
            self.load(access, self.arrays[access.value].strides_in(access.axes, rank))
        for node in expression.nodes:
            self.compute(node, self.storing)
        for access in expression.stores:
            array, lanes = self.arrays[access.value], self.gathered(access, self.storing)
            strides = array.strides_in(access.axes, rank)
            self.storing.after.append(self.addressing.store(array, strides, lanes, "exists"))

    def reduce(self, reductions: Sequence[Reduction]) -> None:
        self.reducers = reducer_type(reductions, "COUNT")
        lane_step = int(self.domain.lanes_are_swept)
        for number, reduction in enumerate(reductions):
            name, dtype = self.new_name(), compute_dtype(reduction.primitive.dtype)
            self.storing.before.append(f"Vector<{c_type(dtype)}, COUNT> {name};")
            self.storing.lanes.append(f"{name}[i] = {self.operand(reduction.operand, dtype)};")
            reducer = f"reducers{reducer_path(number, len(reductions))}"
            self.storing.after.append(f"{reducer}.add({name}, at, {lane_step}, exists);")

    def struct(self, constants: Sequence[str], code: list[str]) -> Struct:
        """`SELF` in the text stands for the struct's name."""
        declarations, params = self.members.finish()
        lines = [
            f"using Index = {'i64' if self.domain.wide else 'int'};",
            *(f"static constexpr int {constant};" for constant in constants),
            *declarations,
            *code,
        ]
        return Struct("\n".join(["struct SELF {", *indent(lines), "};\n"]), params, frozenset(self.headers))

    def finish(self, *constants: str) -> Struct:
        fragment = [
            f"using Reducers = {self.reducers};",
            f"struct Fetched {{ {' '.join(self.fetched)} }};",
            "Reducers reducers;",
            *self.state,
            "DEVICE Fragment(const SELF& body, Index at) {",
            *indent(["reducers.clear();", *self.opening.lines()]),
            "}",
            "DEVICE Fetched fetch(const SELF& body, Index at) const {",
            *indent(["Fetched fetched;", *self.fetching, "return fetched;"]),
            "}",
            "DEVICE void prefetch(const SELF& body, Index at) const {",
            *indent(self.prefetching),
            "}",
            "template <class Given, class Exists = Always> DEVICE void store(",
            "    const SELF& body, Index at, const Given& given, const Fetched& fetched, Exists exists = {}) {",
            *["  if (!exists) return;"] * (bool(self.headers) or self.branches),  # the headers' code reports faults
            *indent(self.storing.lines()),
            "}",
        ]
        return self.struct(constants, ["template <int COUNT> struct Fragment {", *indent(fragment), "};"])
