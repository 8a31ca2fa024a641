"""How to draw the arguments of each public function and method."""

from typing import NamedTuple

import numpy as np

from tests.ops.drawing import ANY, DISCRETE, FLOATS, INTEGERS, NUMBERS, WIDE_FLOATS, Type, call

SIGNED = (*FLOATS, "int64", "int32", "int8")
REAL = (*FLOATS, "int64")


class Case(NamedTuple):
    arguments: object
    specials: bool
    gradients: bool


CASES = {}


def case(names, arguments=None, specials=True, gradients=True):
    """`specials` is false where NaN or infinite input has no defined result."""
    if arguments is None:
        return lambda function: case(names, function, specials, gradients)
    for name in names.split():
        assert name not in CASES
        CASES[name] = Case(arguments, specials, gradients)
    return arguments


def unary(among=ANY, **options):
    return lambda d: call(d.tensor(among, **options))


def binary(among=ANY, numbers=True, **options):
    return lambda d: call(x := d.tensor(among), (d.operand if numbers else d.partner)(x, among, **options))


def along_dim(among=ANY, **options):
    return lambda d: call(x := d.tensor(among, **options), d.dim(x))


# Arithmetic
case("mul multiply true_divide __add__ __radd__ __iadd__ __mul__ __rmul__ __imul__", binary())
case("__truediv__ __itruediv__", binary())
case("__rtruediv__", lambda d: call(d.tensor(), d.number(NUMBERS)))
case("__sub__ __isub__ __rsub__", binary(NUMBERS))
case("add sub subtract rsub", lambda d: call(x := d.tensor(NUMBERS), d.operand(x, NUMBERS), alpha=d.one_of(1, 2, 3)))
case("neg negative positive abs absolute square __neg__ __pos__ __abs__", unary(NUMBERS))
case("sign sgn reciprocal", unary())
case("pow __pow__ __ipow__ float_power", lambda d: call(x := d.tensor(REAL), d.operand(x, REAL, low=0)))
case("__rpow__", lambda d: call(d.tensor(REAL, low=0), d.number(REAL, low=0)))
case("bitwise_and bitwise_or bitwise_xor __and__ __or__ __xor__ __iand__ __ior__ __ixor__", binary(DISCRETE))
case("__rand__ __ror__ __rxor__", binary(DISCRETE))
case("bitwise_not __invert__", unary(DISCRETE))
case("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__ __ilshift__ __irshift__", binary(INTEGERS, low=0))
case("__rlshift__ __rrshift__", lambda d: call(d.tensor(INTEGERS, low=0), d.number(INTEGERS, low=0)))
case("addcmul", lambda d: call(x := d.tensor(REAL), d.partner(x, REAL), d.like(x), value=d.one_of(1, -2)))
case("addcdiv", lambda d: call(x := d.tensor(FLOATS), d.like(x), d.partner(x, FLOATS, low=1), value=d.number(FLOATS)))
case("lerp", lambda d: call(x := d.tensor(FLOATS), d.like(x), d.one_of(d.random(), d.like(x, low=0, high=1))))


@case("floor_divide remainder fmod __floordiv__ __ifloordiv__ __mod__ __imod__", specials=False)
def division(d):
    d.on_grid = True  # off it, a quotient near a whole number may round either way
    return call(x := d.tensor(SIGNED), d.operand(x, SIGNED, **d.one_of({"low": 1}, {"high": -1})))


case("div divide", lambda d: call(*division(d).args, rounding_mode=d.one_of(None, "floor", "trunc")), specials=False)
case(
    "__rfloordiv__ __rmod__", lambda d: call(d.tensor(("int64", "float32"), low=1), d.number(INTEGERS)), specials=False
)

# Comparison and choice
case("eq ne lt le gt ge greater greater_equal less less_equal not_equal", binary())
case("__eq__ __ne__ __lt__ __le__ __gt__ __ge__", binary())
case("logical_and logical_or logical_xor", binary(numbers=False), gradients=False)
case("logical_not", unary(), gradients=False)
case("maximum minimum fmax fmin", binary(numbers=False))
case("isnan isinf isfinite isposinf isneginf", unary())
case("signbit", unary(), specials=False)
case("isclose allclose", lambda d: call(x := d.tensor(), d.like(x), rtol=0.3, atol=d.one_of(0, 6), equal_nan=d.flag()))
case("equal", lambda d: call(x := d.tensor(), d.one_of(x, d.like(x), d.partner(x))))
case("where", lambda d: call(mask := d.tensor(("bool",)), x := d.tensor(ANY, d.narrower(mask.shape)), d.operand(x)))
case("masked_fill", lambda d: call(x := d.tensor(), d.tensor(("bool",), d.narrower(x.shape)), d.number(low=0)))
case("clamp_min clamp_max", binary(SIGNED))
case("nan_to_num", lambda d: call(d.tensor(), d.number(FLOATS), d.one_of(None, 9.0), d.one_of(None, -9.0)))
case("copysign", binary(NUMBERS), specials=False)
case("heaviside", lambda d: call(x := d.tensor(NUMBERS), d.like(x)), specials=False)


@case("clamp clip")
def clamp(d):
    x = d.tensor(SIGNED)
    bounds = [d.number(SIGNED), d.number(SIGNED)] if d.flag() else [d.like(x, high=-1), d.like(x, low=0)]
    bounds[d.randrange(2)] = d.one_of(bounds[0], None) if np.isscalar(bounds[0]) else None
    return call(x, min=bounds[0], max=bounds[1])


# Transcendental functions and activations
case("exp expm1 exp2 log log1p log2 log10 rsqrt sqrt sin cos tan tanh sigmoid erf erfc sinc deg2rad rad2deg", unary())
case("atan arctan sinh cosh asinh arcsinh", unary())
case("asin arcsin acos arccos atanh arctanh erfinv", unary(low=-1, high=1))
case("acosh arccosh", unary(low=0))
case("floor ceil trunc fix relu relu_", unary(NUMBERS))
case("round", lambda d: call(d.tensor(NUMBERS)) if d.flag() else call(d.tensor(WIDE_FLOATS), decimals=d.randint(-1, 2)))
case("frac", unary(FLOATS))
case("logit", lambda d: call(d.tensor(FLOATS, low=0, high=1), d.one_of(None, 0.125)))
case("atan2 arctan2 hypot logaddexp", binary(FLOATS, numbers=False), specials=False)
case("xlogy", binary(REAL, low=0))
case("softmax log_softmax", lambda d: call(x := d.tensor(FLOATS), d.dim(x), dtype=d.type(FLOATS)))

# Reductions
case("sum nansum", lambda d: call(x := d.tensor(), d.some_dims(x), d.flag(), dtype=d.type(FLOATS)))
case("mean nanmean", lambda d: call(x := d.tensor(FLOATS), d.some_dims(x), d.flag(), dtype=d.type(WIDE_FLOATS)))
case("prod", lambda d: call(x := d.tensor((*WIDE_FLOATS, *DISCRETE)), d.dim(x), d.flag()))
case("any all", lambda d: call(x := d.tensor(), d.some_dims(x), d.flag()))
case("count_nonzero", lambda d: call(x := d.tensor(), d.some_dims(x)))
case("amax amin logsumexp", lambda d: call(x := d.tensor(), d.one_of(d.dim(x), d.dims(x)), d.flag()))
case("aminmax argmax argmin", lambda d: call(x := d.tensor(NUMBERS), dim=d.one_of(None, d.dim(x)), keepdim=d.flag()))
case("max min", lambda d: call(x := d.tensor(), *d.one_of((), (d.dim(x), d.flag()), (d.partner(x),))))
case("cumsum cumprod", along_dim((*WIDE_FLOATS, *DISCRETE)))
case("cummax cummin", along_dim())
case("diff", lambda d: call(x := d.tensor(least_rank=1), d.randint(0, 2), d.dim(x), d.one_of(None, d.like(x))))
case("sum_to_size", lambda d: call(x := d.tensor(FLOATS), d.narrower(x.shape)))
case("dist", lambda d: call(x := d.tensor(WIDE_FLOATS, least=1), d.like(x), d.one_of(1, 2, 3)))
case("renorm", lambda d: call(x := d.tensor(WIDE_FLOATS, least_rank=2), d.one_of(1, 2), d.dim(x), 2.3), specials=False)
case("cosine_similarity", lambda d: call(x := d.tensor(WIDE_FLOATS, low=1), d.like(x), d.dim(x)), specials=False)
case("corrcoef", lambda d: call(d.tensor(WIDE_FLOATS, (d.size(1), 6), distinct=True)))


@case("trapezoid trapz", specials=False)
def trapezoid(d):
    return call(y := d.tensor(WIDE_FLOATS, least_rank=1), *d.one_of((), (d.like(y),)), dim=d.dim(y))


@case("cov", specials=False)
def cov(d):
    x = d.tensor(WIDE_FLOATS, (d.size(1), 6))
    weights = {"fweights": d.tensor(("int64",), (6,), low=1), "aweights": d.like(x, (6,), low=1)}
    return call(x, correction=d.randint(0, 2), **{key: value for key, value in weights.items() if d.flag()})


@case("var std var_mean std_mean", specials=False)
def spread(d):
    x = d.tensor(FLOATS)
    options = d.one_of({}, {"unbiased": d.flag()}, {"correction": d.randint(0, 2)})
    return call(x, dim=d.some_dims(x), keepdim=d.flag(), **options)


@case("norm", specials=False)
def norm(d):
    x = d.tensor(FLOATS, least=1)
    return call(x, d.one_of(2, 2, 1, 0, 3, 0.5, -1, np.inf, -np.inf), d.some_dims(x), d.flag())


@case("cdist", specials=False)
def cdist(d):
    batch, length = d.shape(d.randint(0, 1)), d.size(1)
    x = d.tensor(WIDE_FLOATS, (*batch, d.one_of(3, 26), length), high=-1)
    return call(x, d.like(x, (d.size(), length), low=1), d.one_of(1, 2, 2, 3))


# Sorting. Where PyTorch leaves the order of ties open, the values are distinct.
case("sort argsort", lambda d: call(x := d.tensor(), dim=d.dim(x), descending=d.flag(), stable=True))
case("topk", lambda d: call(x := d.tensor(WIDE_FLOATS, distinct=True, least_rank=1), d.size() // 2, d.dim(x), d.flag()))
case("kthvalue", lambda d: call(x := d.tensor(WIDE_FLOATS, distinct=True), d.randint(1, 2), d.dim(x), d.flag()))
case("mode", lambda d: call(x := d.tensor(INTEGERS), d.dim(x), d.flag()))
case("isin", lambda d: call(d.tensor(("float32", "int64")), d.tensor(("float32", "int64")), invert=d.flag()))
case("histc", lambda d: call(d.tensor(WIDE_FLOATS), d.randint(1, 6), *d.one_of((), (-2, 2))), specials=False)
case("bincount", lambda d: call(x := d.tensor(INTEGERS, rank=1, low=0), d.one_of(None, d.tensor(FLOATS, x.shape)), 2))


@case("median")
def median(d):
    if d.flag():
        return call(d.tensor(REAL, least=1))
    return call(x := d.tensor(WIDE_FLOATS, distinct=True), d.dim(x), d.flag())


@case("quantile")
def quantile(d):
    x = d.tensor(WIDE_FLOATS, distinct=True, least=1)
    method = d.one_of("linear", "linear", "lower", "higher", "midpoint", "nearest")
    return call(x, d.one_of(0, 0.25, 0.3, 1), d.one_of(None, d.dim(x)), d.flag(), interpolation=method)


@case("searchsorted", specials=False)
def searchsorted(d):
    table = np.sort(d.tensor(("float32", "int64"), least_rank=1))
    values = d.like(table, d.shape() if table.ndim == 1 else (*table.shape[:-1], d.size()))
    return call(table, values, right=d.flag(), out_int32=d.flag())


case(
    "bucketize", lambda d: call(d.tensor(REAL), np.sort(d.tensor(WIDE_FLOATS, rank=1)), right=d.flag()), specials=False
)


@case("unique unique_consecutive", specials=False)
def unique(d):
    x = d.tensor(("float32", "int64", "uint8", "bool"), low=0, high=1, least_rank=1, least=1)
    return call(x, return_inverse=d.flag(), return_counts=d.flag(), dim=d.one_of(None, d.dim(x)))


# Views, joins and repeats
case("reshape view", lambda d: call(x := d.tensor(), d.one_of((-1,), x.shape[::-1], (-1, 1, *x.shape[1:]), (2, -1))))
case("view_as reshape_as", lambda d: call(x := d.tensor(), d.tensor(shape=x.shape[::-1])))
case("flatten transpose swapaxes swapdims", lambda d: call(x := d.tensor(), d.dim(x), d.dim(x)))
case("movedim moveaxis", lambda d: call(x := d.tensor(), dims := d.dims(x), tuple(d.sample(dims, len(dims)))))
case("ravel clone contiguous detach numel is_floating_point is_complex zero_ T", unary())
case("atleast_1d atleast_2d atleast_3d", lambda d: call(*[d.tensor() for _ in range(d.randint(1, 2))]))
case("t", lambda d: call(d.tensor(rank=d.randint(0, 3))))
case("mT fliplr", unary(least_rank=2))
case("flipud __reversed__ __iter__", unary(least_rank=1))
case("__getitem__", lambda d: call(d.tensor(least_rank=1), d.randint(-2, 2)))
case("__contains__", lambda d: call(d.tensor(), d.number()))
case("unflatten", lambda d: call(x := d.tensor(least_rank=1), d.dim(x), d.one_of((1, -1), (-1, 2), (-1, 1, 1))))
case("squeeze", lambda d: call(x := d.tensor(), *d.one_of((), (d.dim(x),), (d.dims(x),))))
case("unsqueeze", lambda d: call(x := d.tensor(), d.dim(x, extra=1)))
case("permute", lambda d: call(x := d.tensor(least_rank=1), d.dims(x, least=x.ndim)))
case("expand broadcast_to", lambda d: call(x := d.tensor(), (2, *[d.one_of(-1, 3 if n == 1 else n) for n in x.shape])))
case("expand_as", lambda d: call(d.tensor(shape=d.narrower(shape := d.shape())), d.tensor(shape=shape)))
case("broadcast_tensors", binary(numbers=False))
case("broadcast_shapes", lambda d: call(shape := d.shape(), d.narrower(shape), d.one_of(1, (2,))))
case("meshgrid", lambda d: call(x := d.tensor(rank=1), d.like(x, d.shape(1)), x, indexing=d.one_of("ij", "xy")))
case("cartesian_prod", lambda d: call(x := d.tensor(rank=1), *[d.like(x, d.shape(1)) for _ in range(d.randrange(3))]))
case("resize_", lambda d: call(d.tensor(shape=(5, 5)), d.shape(2)), gradients=False)
case("resize_as_", lambda d: call(x := d.tensor(shape=(5, 5)), d.like(x, d.shape(2))), gradients=False)
case("narrow", lambda d: call(x := d.tensor(least_rank=1), d.dim(x), d.randint(-2, 2), d.randint(0, 2)))
case("select", lambda d: call(x := d.tensor(), d.dim(x), d.randint(-2, 2)))
case("unbind", along_dim())
case("split chunk", lambda d: call(x := d.tensor(), d.size(), d.dim(x)))
case("split_with_sizes", lambda d: call(x := d.tensor(least_rank=1), [1, 0, x.shape[-1] - 1], -1))
case("tensor_split", lambda d: call(x := d.tensor(least_rank=1), d.one_of(d.size(), [1, 3], [-1]), d.dim(x)))
case("stack", lambda d: call([x := d.tensor(), d.tensor(shape=x.shape)], d.dim(x, extra=1)))
case("hstack vstack row_stack dstack column_stack", lambda d: call([x := d.tensor(), d.tensor(shape=x.shape)]))
case("repeat", lambda d: call(x := d.tensor(), [d.size() // 2 for _ in range(x.ndim + d.randint(0, 1))]))
case("tile", lambda d: call(d.tensor(), [d.randint(0, 2) for _ in range(d.randint(1, 3))]))
case("flip", lambda d: call(x := d.tensor(), d.dims(x)))
case("rot90", lambda d: call(x := d.tensor(least_rank=2), d.randint(-4, 4), d.dims(x, least=2)[:2]))
case("roll", lambda d: call(x := d.tensor(least_rank=1), *d.one_of((d.randint(-7, 7),), ((1, -2), (d.dim(x), -1)))))
case("unfold", lambda d: call(x := d.tensor(), d.dim(x), d.randint(1, 2), d.randint(1, 3)))


@case("cat concat concatenate")
def cat(d):
    x = d.tensor(least_rank=1)
    axis = d.randrange(x.ndim)
    other = d.tensor(shape=(*x.shape[:axis], d.size(), *x.shape[axis + 1 :]))
    return call([x, other, *d.one_of((), (d.tensor(shape=(0,)),))], axis - d.one_of(0, x.ndim))


@case("repeat_interleave")
def repeat_interleave(d):
    x = d.tensor(least_rank=1)
    return call(x, *d.one_of((d.size(),), (d.size(), d.dim(x)), (d.index(x.shape[-1:], 3), -1)))


# Diagonals
case("diagonal", lambda d: call(x := d.tensor(least_rank=2), d.randint(-3, 3), *d.dims(x, least=2)[:2]))
case("diag_embed", lambda d: call(d.tensor(least_rank=1), d.randint(-2, 2), *d.one_of((), (1, 0), (0, -1))))
case("diag", lambda d: call(d.tensor(rank=d.randint(1, 2)), d.randint(-3, 3)))
case("trace", unary((*WIDE_FLOATS, *INTEGERS), rank=2))
case("tril triu", lambda d: call(d.tensor(least_rank=2), d.randint(-3, 3)))
case("tril_indices triu_indices", lambda d: call(*d.shape(2), d.randint(-3, 3)))
case("fill_diagonal_", lambda d: call(d.tensor(shape=d.one_of(d.shape(2), (7, 2), (3, 3, 3))), 1, d.flag()))

# Gathering and scattering
case("take", lambda d: call(x := d.tensor(least=1), d.index(d.shape(), x.size, negative=True)))
case("index_select", lambda d: call(x := d.tensor(least_rank=1, least=1), -1, d.index(d.shape(1), x.shape[-1])))
case("index_fill", lambda d: call(x := d.tensor(least_rank=1, least=1), 0, d.index((2,), len(x), negative=True), 1))
case("masked_select", lambda d: call(x := d.tensor(), d.tensor(("bool",), d.narrower(x.shape))))
case("masked_scatter", lambda d: call(x := d.tensor(), d.tensor(("bool",), d.narrower(x.shape)), d.like(x)))
case("nonzero", lambda d: call(d.tensor(), as_tuple=d.flag()))
case("argwhere", unary())
case("unravel_index", lambda d: call(d.index(d.shape(least=1), int(np.prod(s := d.shape(least_rank=1, least=1)))), s))


def covering_index(d, x, axis, distinct=False):
    """An index along `axis` that covers a corner of `x`."""
    shape = [d.one_of(size, d.randint(1, size)) for size in x.shape]
    if not distinct:
        return d.index(shape, x.shape[axis])
    order = np.argsort(d.tensor(("int64",), x.shape, distinct=True), axis)
    return order[tuple(map(slice, shape))]


@case("gather")
def gather(d):
    x = d.tensor(least_rank=1, least=1)
    return call(x, axis := d.randrange(-x.ndim, x.ndim), covering_index(d, x, axis))


@case("take_along_dim")
def take_along_dim(d):
    x = d.tensor(least_rank=1, least=1)
    return call(x, d.index([*[d.one_of(1, size) for size in x.shape[:-1]], d.size(1)], x.shape[-1]), d.one_of(-1, None))


@case("scatter")
def scatter(d):
    x = d.tensor(least_rank=1, least=1)
    index = covering_index(d, x, axis := d.randrange(x.ndim), distinct=True)
    return call(x, axis, index, d.one_of(d.like(x, index.shape), d.like(x), d.number(low=0)))


@case("scatter_add")
def scatter_add(d):
    x, axis, index = gather(d).args
    return call(x, axis, index, d.like(x, index.shape))


@case("scatter_reduce", specials=False)
def scatter_reduce(d):
    x = d.tensor((*WIDE_FLOATS, "int64"), least_rank=1, least=1)
    index = covering_index(d, x, axis := d.randrange(x.ndim))
    reduce = d.one_of("sum", "mean", "amax", "amin")
    include_self = d.flag()  # PyTorch gives a cell that is left out a share of a tie, so such cells don't tie
    return call(
        x if include_self else np.abs(x) + 4, axis, index, d.like(x, index.shape), reduce, include_self=include_self
    )


@case("index_add")
def index_add(d):
    x = d.tensor(NUMBERS, least_rank=1, least=1)
    return call(x, -1, d.index((3,), x.shape[-1]), d.like(x, (*x.shape[:-1], 3)), alpha=d.one_of(1, 2))


@case("index_copy")
def index_copy(d):
    x = d.tensor(least_rank=1, least=2)
    return call(x, 0, d.permutation(len(x), 2), d.like(x, (2, *x.shape[1:])))


@case("index_put index_put_")
def index_put(d):
    x, accumulate = d.tensor(NUMBERS, least_rank=2, least=2), d.flag()
    rows = d.index((2,), len(x)) if accumulate else d.permutation(len(x), 2)
    return call(x, (rows, d.index((2,), x.shape[1], negative=True)), d.like(x, (2, *x.shape[2:])), accumulate)


# Products
def product_of(left, right, added=None):
    """Shapes as letters, which each draw replaces by sizes."""

    def arguments(d):
        sizes = {letter: d.size(least=0 if added is None else 1) for letter in "abmkn"} | {"1": 1}
        x, y = (tuple(map(sizes.get, d.choice(shapes.split()))) for shapes in (left, right))
        operands = [first := d.tensor(REAL, x), d.like(first, y)]
        if added is None:
            return call(*operands)
        bias = d.like(first, d.narrower(tuple(map(sizes.get, added))))
        return call(bias, *operands, beta=d.one_of(1, 0, 2), alpha=d.one_of(1, -1))

    return arguments


case("matmul __matmul__", product_of("k mk bmk a1mk", "k kn bkn 1kn"), specials=False)
case("__rmatmul__", product_of("kn", "mk"), specials=False)
case("mm", product_of("mk", "kn"), specials=False)
case("bmm", product_of("bmk", "bkn"), specials=False)
case("mv", product_of("mk", "k"), specials=False)
case("dot", product_of("k", "k"), specials=False)
case("inner", product_of("k amk", "k nk"), specials=False)
case("outer ger", product_of("m", "n"))
case("kron", product_of("m mk", "n abn"))
case("addmm", product_of("mk", "kn", added="mn"), specials=False)
case("addmv", product_of("mk", "k", added="m"), specials=False)
case("baddbmm", product_of("bmk", "bkn", added="bmn"), specials=False)
case("cross", lambda d: call(x := d.tensor(WIDE_FLOATS, (2, 3, d.size())), d.like(x), dim=d.one_of(1, None)))
case("tensordot", lambda d: call(*product_of("mab", "abn")(d).args, d.one_of(2, 0, ([2], [1]))), specials=False)


@case("einsum", specials=False)
def einsum(d):
    equation = d.one_of(
        *[
            "ij,jk->ik",
            "ij,jk",
            "bij,bkj->bki",
            "ii",
            "ii->i",
            "ij->j",
            "i,j",
            "...ij,...j->...i",
            "bi,ij,bj->b",
            "iij,k->kj",
            "i...,i->...",
            "ji",
        ],
        "b c i j, b d i j -> b c d",
    )
    sizes = {letter: (d.size(1),) for letter in "bcdijk"} | {"*": d.shape(d.randint(0, 2), least=1), " ": ()}
    terms, among = equation.replace("...", "*").partition("->")[0].split(","), (d.dtype(WIDE_FLOATS),)
    return call(equation, *[d.tensor(among, sum(map(sizes.get, term), ())) for term in terms])


# Creation, conversion and types
case("zeros ones", lambda d: call(d.shape(), dtype=d.type()))
case("new_zeros new_ones", lambda d: call(d.tensor(), d.shape(), dtype=d.type()))
case("zeros_like ones_like", lambda d: call(d.tensor(), dtype=d.type()))
case("full", lambda d: call(d.shape(), d.number(low=0), dtype=d.type()))
case("new_full", lambda d: call(d.tensor(), d.shape(), d.number(low=0), dtype=d.type()))
case("conj real", unary())
case("expand_copy", lambda d: call(x := d.tensor(), (2, *x.shape)))
case("full_like fill fill_", lambda d: call(d.tensor(), d.number(low=0)))
case("scalar_tensor", lambda d: call(d.number(low=0), dtype=d.type()))
case("tensor as_tensor", lambda d: call(d.tensor((*WIDE_FLOATS, *DISCRETE), low=0).tolist(), dtype=d.type()), False)
case("new_tensor new", lambda d: call(d.tensor(), d.tensor(INTEGERS, low=0, least_rank=1).tolist()))
case("arange", lambda d: call(d.number(REAL, high=0), d.number(REAL, low=0), d.one_of(1, 2, 0.3, -1)))
case("linspace logspace", lambda d: call(d.number(REAL), d.number(REAL), d.size(), dtype=d.type(WIDE_FLOATS)))
case("eye", lambda d: call(*d.shape(d.randint(1, 2)), dtype=d.type()))
case("copy_", lambda d: call(x := d.tensor(low=0), d.tensor(shape=d.narrower(x.shape), low=0)), specials=False)
case("bfloat16 bool byte char double float half int long short", unary(low=0), specials=False)
case("type_as", lambda d: call(d.tensor(low=0), d.tensor()), specials=False)
case("type", lambda d: call(d.tensor(low=0), Type(d.dtype())), specials=False)
case("promote_types can_cast", lambda d: call(Type(d.choice(ANY)), Type(d.choice(ANY))))
case("result_type", lambda d: call(*[d.one_of(d.tensor(), d.tensor(rank=0), d.number()) for _ in range(2)]))
