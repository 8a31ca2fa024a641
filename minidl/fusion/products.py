"""Has a matrix product make its result in the shape in which it is used, so that the work after it can join it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from minidl.core.primitives import Broadcast, Matmul, Permute, Pointwise, Reshape
from minidl.core.program import Node, Program, Value, make_node


def _operand_views(product: Node, view: Node) -> tuple[Node, ...]:
    """Two views of the operands whose product is this view of the result, if there are such."""
    left, right = (operand for operand in product.operands if isinstance(operand, Value))
    *batch, row, column = range(len(left.spec.shape))
    if view.primitive == Permute((*batch, column, row)):  # so a weight's gradient is laid out as the weight is
        return make_node(view.primitive, right), make_node(view.primitive, left)
    shape, (length, columns) = view.results[0].spec.shape, right.spec.shape[-2:]
    if isinstance(view.primitive, Reshape) and not batch and shape[2:] and shape[-1] == columns and 0 not in shape:
        stacked = Broadcast((*shape[:-2], length, columns))  # a linear layer on more than two axes
        return make_node(Reshape((*shape[:-1], length)), left), make_node(stacked, right)
    return ()


def _with_biases_after_views(nodes: Sequence[Node], products: Mapping[Any, Node]) -> Iterator[Node]:
    """PyTorch's linear layer adds its bias to the flat result, and then restores the batch axes."""
    users = defaultdict(list)
    for node in nodes:
        for operand in node.operands:
            users[operand].append(node)
    moved: set[Value] = set()
    for node in nodes:
        if isinstance(node.primitive, Pointwise) and node.primitive.op == "add" and node.operands[0] in products:
            (flat, bias), (view, *others) = node.operands, users.get(node.results[0], [node])
            is_bias = isinstance(bias, Value) and bias.spec.shape == products[flat].results[0].spec.shape[-1:]
            is_reshaped = isinstance(view.primitive, Reshape) and not others and len(users[flat]) == 1
            if is_bias and is_reshaped and _operand_views(products[flat], view):
                yield (shaped := make_node(view.primitive, flat))
                yield Node(node.primitive, (*shaped.results, bias), view.results)
                yield Node(Reshape(node.results[0].spec.shape), view.results, node.results)
                moved.update(view.results)
                continue
        if moved.isdisjoint(node.results):
            yield node


def with_views_inside_products(program: Program) -> list[Node]:
    """The program's nodes. A product that only such a view uses is left among them, unused."""
    products = {node.results[0]: node for node in program.nodes if isinstance(node.primitive, Matmul)}
    given = list(_with_biases_after_views(program.nodes, products)) if products else program.nodes
    uses = Counter(item for node in given for item in node.operands if item in products)
    uses.update([*program.outputs, *(source for _, source in program.writes)])
    nodes: list[Node] = []
    for node in given:
        source = node.operands[0] if isinstance(node.primitive, Permute | Reshape) else None
        if source in products and uses[source] == 1 and (views := _operand_views(products[source], node)):
            nodes += views
            node = Node(products[source].primitive, tuple(view.results[0] for view in views), node.results)
        nodes.append(node)
    return nodes
