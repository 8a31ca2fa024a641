"""Groups while they grow, and the dependencies between them."""

from collections.abc import Container, Iterable

from minidl.core import dtypes
from minidl.core.primitives import Conv, ConvInputGrad, Matmul, MaxPoolGrad, Pointwise, Reduce, Resample, Reshape
from minidl.core.program import Value
from minidl.core.spec import Shape
from minidl.fusion.cut import Choice, loads_of, nodes_of
from minidl.fusion.ir import Access, Computed, Expression, Group, Reduction, Step, rank_of
from minidl.fusion.simplify import without_clamps

PRODUCTS = (Conv, ConvInputGrad, Matmul)
BODY_ONLY = (MaxPoolGrad, Resample, Reshape)  # they load ahead of the arithmetic, which a finale has no step for

MAX_LOADS = 32
MAX_NODES = 160
MAX_REDUCTIONS = 3
# A product's epilogue shares its registers with the main loop.
MAX_EPILOGUE_ARRAYS = 4
MAX_EPILOGUE_SUMS = 2
EPILOGUE_SUMS = {"sum": 1, "moments": 2}  # running sums for each channel


class Dependencies:
    """A graph that only grows, and knows each vertex's ancestors as a bit set."""

    def __init__(self) -> None:
        self.ancestors: list[int] = []
        self.children: list[set[int]] = []

    def add_vertex(self) -> int:
        self.ancestors.append(0)
        self.children.append(set())
        return len(self.children) - 1

    def follows(self, later: int, earlier: int) -> bool:
        return later == earlier or bool(self.ancestors[later] >> earlier & 1)

    def add_edges(self, parents: Iterable[int], child: int) -> None:
        gained = 0
        for parent in parents:
            self.children[parent].add(child)
            gained |= self.ancestors[parent] | 1 << parent
        pending = [child]
        while pending:
            vertex = pending.pop()
            if gained & ~self.ancestors[vertex]:
                self.ancestors[vertex] |= gained
                pending += self.children[vertex]


class Part:
    """A growing expression: a group's body, finale or prologue."""

    def __init__(self, draft: "Draft", rank: int) -> None:
        self.draft, self.rank = draft, rank
        self.loads: list[Access] = []
        self.nodes: list[Computed] = []
        self.present: set[Access] = set()
        self.spanning: dict[Value, Access] = {}  # those present that vary along every axis
        self.made: list[Access] = []  # those that it is the first to compute, and so must store if anyone loads them

    @property
    def is_map(self) -> bool:
        return self is self.draft.body and self.draft.anchor is None

    def mask_of(self, load: Access) -> list[Computed]:
        """The nodes that turn a load into a bool value, if that is all that comes of it. The last gives the value."""
        inside, nodes = {load}, []
        used_outside = {reduction.operand for reduction in self.draft.reductions}
        for node in self.nodes:
            if isinstance(node.primitive, Pointwise) and node.accesses and inside.issuperset(node.accesses):
                inside.add(node.result)
                nodes.append(node)
            else:
                used_outside.update(node.accesses)
        if not nodes or load.value.spec.dtype is dtypes.bool_ or nodes[-1].result.value.spec.dtype is not dtypes.bool_:
            return []
        return nodes if inside & used_outside == {nodes[-1].result} else []

    def finish(self, stored: Container[Value]) -> Expression:
        stores = tuple(access for access in self.made if access.value in stored)
        makers = {node.result: node for node in self.nodes}
        return Expression(tuple(self.loads), tuple(without_clamps(node, makers) for node in self.nodes), stores)


class Draft:
    def __init__(self, index: int, shape: Shape, anchor: Step | None = None) -> None:
        self.index, self.shape, self.anchor = index, shape, anchor
        self.body = Part(self, rank_of(shape))
        self.prologue: Part | None = None
        self.finale: Part | None = None
        self.reduced_axes: tuple[int, ...] = ()
        self.reductions: list[Reduction] = []

    @property
    def is_product(self) -> bool:
        return self.anchor is not None and isinstance(self.anchor.primitive, PRODUCTS)

    @property
    def channel_axis(self) -> int:
        """Of a product."""
        return len(self.shape) - 1 if self.anchor and isinstance(self.anchor.primitive, Matmul) else 1

    @property
    def can_fail(self) -> bool:
        return any(node.can_fail for part in (self.body, self.finale) if part for node in part.nodes)

    def has_room(self, part: Part, choice: Choice) -> bool:
        loads, nodes = part.loads + loads_of(choice), nodes_of(choice)
        if len(loads) > MAX_LOADS or len(part.nodes) + len(nodes) > MAX_NODES:
            return False
        if part is self.finale and any(isinstance(node.primitive, BODY_ONLY) for node in nodes):
            return False
        if not self.is_product or part is not self.body:
            return True
        arrays = sum(access.rank > 1 for access in loads)
        return arrays <= MAX_EPILOGUE_ARRAYS and all(isinstance(node.primitive, Pointwise) for node in nodes)

    def is_by_sample(self, axes: tuple[int, ...]) -> bool:
        """Whether these are the pixels of each of a convolution's several samples."""
        pixels = tuple(axis for axis, size in enumerate(self.shape) if axis > 1 and size != 1)
        return self.is_product and self.channel_axis == 1 and self.shape[0] > 1 and axes == pixels != ()

    def extended(self, choice: Choice) -> Group:
        """Its anchor and its body, as they would be with this much more."""
        body = Expression((*self.body.loads, *loads_of(choice)), (*self.body.nodes, *nodes_of(choice)))
        return Group(self.shape, body, self.anchor)

    def can_reduce(self, primitive: Reduce, axes: tuple[int, ...]) -> bool:
        if self.reductions and (axes != self.reduced_axes or len(self.reductions) >= MAX_REDUCTIONS):
            return False
        if not self.is_product:
            return True
        channels = self.channel_axis
        all_but_channels = tuple(axis for axis, size in enumerate(self.shape) if axis != channels and size != 1)
        ops = [primitive.op, *(reduction.primitive.op for reduction in self.reductions)]
        return (
            (axes == all_but_channels or self.is_by_sample(axes))
            and dtypes.compute_dtype(primitive.dtype) is dtypes.float32
            and all(op in EPILOGUE_SUMS for op in ops)
            and sum(EPILOGUE_SUMS[op] for op in ops) <= MAX_EPILOGUE_SUMS
        )

    def finish(self, stored: Container[Value]) -> Group:
        return Group(
            self.shape,
            self.body.finish(stored),
            self.anchor,
            self.prologue.finish(stored) if self.prologue else None,
            self.reduced_axes,
            tuple(self.reductions),
            self.finale.finish(stored) if self.finale else Expression(),
        )
