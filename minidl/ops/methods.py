"""Tensor's methods. Most are the functions of the same name, which take the tensor first."""

import builtins
from collections.abc import Sequence
from typing import Any

from minidl.core import dtypes
from minidl.ops import (
    activations,
    arithmetic,
    comparison,
    contraction,
    copying,
    creation,
    diagonals,
    gathering,
    indexing,
    joining,
    products,
    reductions,
    sampling,
    scans,
    sorting,
    statistics,
    strided,
    tensor_types,
    transcendental,
    views,
)
from minidl.ops.arguments import Operand, require_rank
from minidl.ops.calling import in_place, in_place_view
from minidl.ops.operators import Operators
from minidl.tensor.declaration import Tensor


class TensorMethods(Operators):
    log_softmax = activations.log_softmax
    relu = activations.relu
    relu_ = activations.relu_
    softmax = activations.softmax

    abs = absolute = arithmetic.abs
    abs_ = absolute_ = in_place(abs)
    add = arithmetic.add
    add_ = in_place(add)
    addcdiv = arithmetic.addcdiv
    addcdiv_ = in_place(addcdiv)
    addcmul = arithmetic.addcmul
    addcmul_ = in_place(addcmul)
    bitwise_and = arithmetic.bitwise_and
    bitwise_and_ = in_place(bitwise_and)
    bitwise_left_shift = arithmetic.bitwise_left_shift
    bitwise_left_shift_ = in_place(bitwise_left_shift)
    bitwise_not = arithmetic.bitwise_not
    bitwise_not_ = in_place(bitwise_not)
    bitwise_or = arithmetic.bitwise_or
    bitwise_or_ = in_place(bitwise_or)
    bitwise_right_shift = arithmetic.bitwise_right_shift
    bitwise_right_shift_ = in_place(bitwise_right_shift)
    bitwise_xor = arithmetic.bitwise_xor
    bitwise_xor_ = in_place(bitwise_xor)
    div = divide = arithmetic.div
    div_ = divide_ = in_place(div)
    float_power = arithmetic.float_power
    floor_divide = arithmetic.floor_divide
    floor_divide_ = in_place(floor_divide)
    fmod = arithmetic.fmod
    fmod_ = in_place(fmod)
    lerp = arithmetic.lerp
    lerp_ = in_place(lerp)
    mul = multiply = arithmetic.mul
    mul_ = multiply_ = in_place(mul)
    neg = negative = arithmetic.neg
    neg_ = negative_ = in_place(neg)
    positive = arithmetic.positive
    pow = arithmetic.pow
    pow_ = in_place(pow)
    reciprocal = arithmetic.reciprocal
    reciprocal_ = in_place(reciprocal)
    remainder = arithmetic.remainder
    remainder_ = in_place(remainder)
    sign = sgn = arithmetic.sign
    sign_ = sgn_ = in_place(sign)
    square = arithmetic.square
    square_ = in_place(square)
    sub = subtract = arithmetic.sub
    sub_ = subtract_ = in_place(sub)
    true_divide = arithmetic.true_divide
    true_divide_ = in_place(true_divide)

    allclose = comparison.allclose
    clamp = clip = comparison.clamp
    clamp_ = clip_ = in_place(clamp)
    clamp_max = comparison.clamp_max
    clamp_max_ = in_place(clamp_max)
    clamp_min = comparison.clamp_min
    clamp_min_ = in_place(clamp_min)
    copysign = comparison.copysign
    copysign_ = in_place(copysign)
    eq = comparison.eq
    eq_ = in_place(eq)
    equal = comparison.equal
    fmax = comparison.fmax
    fmin = comparison.fmin
    ge = greater_equal = comparison.ge
    ge_ = greater_equal_ = in_place(ge)
    gt = greater = comparison.gt
    gt_ = greater_ = in_place(gt)
    heaviside = comparison.heaviside
    isclose = comparison.isclose
    isfinite = comparison.isfinite
    isinf = comparison.isinf
    isnan = comparison.isnan
    isneginf = comparison.isneginf
    isposinf = comparison.isposinf
    le = less_equal = comparison.le
    le_ = less_equal_ = in_place(le)
    logical_and = comparison.logical_and
    logical_and_ = in_place(logical_and)
    logical_not = comparison.logical_not
    logical_not_ = in_place(logical_not)
    logical_or = comparison.logical_or
    logical_or_ = in_place(logical_or)
    logical_xor = comparison.logical_xor
    logical_xor_ = in_place(logical_xor)
    lt = less = comparison.lt
    lt_ = less_ = in_place(lt)
    masked_fill = comparison.masked_fill
    masked_fill_ = in_place(masked_fill)
    maximum = comparison.maximum
    minimum = comparison.minimum
    nan_to_num = comparison.nan_to_num
    nan_to_num_ = in_place(nan_to_num)
    ne = not_equal = comparison.ne
    ne_ = not_equal_ = in_place(ne)
    signbit = comparison.signbit

    cross = contraction.cross
    kron = contraction.kron

    clone = copying.clone
    contiguous = copying.contiguous
    copy_ = copying.copy_
    conj = copying.conj
    real = property(copying.real)
    fill_ = copying.fill_
    get_device = copying.get_device
    is_complex = copying.is_complex
    resize_ = copying.resize_
    resize_as_ = copying.resize_as_
    type_as = copying.type_as
    zero_ = copying.zero_

    diag = diagonals.diag
    diag_embed = diagonals.diag_embed
    diagonal = diagonals.diagonal
    fill_diagonal_ = diagonals.fill_diagonal_
    trace = diagonals.trace
    tril = diagonals.tril
    tril_ = in_place(tril)
    triu = diagonals.triu
    triu_ = in_place(triu)

    argwhere = gathering.argwhere
    gather = gathering.gather
    index_add = gathering.index_add
    index_add_ = in_place(index_add)
    index_copy = gathering.index_copy
    index_copy_ = in_place(index_copy)
    index_fill = gathering.index_fill
    index_fill_ = in_place(index_fill)
    index_select = gathering.index_select
    masked_scatter = gathering.masked_scatter
    masked_scatter_ = in_place(masked_scatter)
    masked_select = gathering.masked_select
    nonzero = gathering.nonzero
    scatter = gathering.scatter
    scatter_ = in_place(scatter)
    scatter_add = gathering.scatter_add
    scatter_add_ = in_place(scatter_add)
    scatter_reduce = gathering.scatter_reduce
    scatter_reduce_ = in_place(scatter_reduce)
    take = gathering.take
    take_along_dim = gathering.take_along_dim

    index_put = indexing.index_put
    index_put_ = indexing.index_put_

    flip = joining.flip
    fliplr = joining.fliplr
    flipud = joining.flipud
    repeat = joining.repeat
    repeat_interleave = joining.repeat_interleave
    roll = joining.roll
    rot90 = joining.rot90
    tile = joining.tile
    unfold = joining.unfold

    as_strided = strided.as_strided
    storage_offset = strided.storage_offset

    addmm = products.addmm
    addmm_ = in_place(addmm)
    addmv = products.addmv
    addmv_ = in_place(addmv)
    baddbmm = products.baddbmm
    baddbmm_ = in_place(baddbmm)
    bmm = products.bmm
    dot = products.dot
    inner = products.inner
    matmul = products.matmul
    mm = products.mm
    mv = products.mv
    outer = ger = products.outer

    all = reductions.all
    amax = reductions.amax
    amin = reductions.amin
    aminmax = reductions.aminmax
    any = reductions.any
    argmax = reductions.argmax
    argmin = reductions.argmin
    count_nonzero = reductions.count_nonzero
    logsumexp = reductions.logsumexp
    max = reductions.max
    mean = reductions.mean
    min = reductions.min
    nanmean = reductions.nanmean
    nansum = reductions.nansum
    prod = reductions.prod
    sum = reductions.sum
    sum_to_size = reductions.sum_to_size

    bernoulli = sampling.bernoulli
    bernoulli_ = sampling.bernoulli_
    exponential_ = sampling.exponential_
    log_normal_ = sampling.log_normal_
    multinomial = sampling.multinomial
    normal_ = sampling.normal_
    random_ = sampling.random_
    uniform_ = sampling.uniform_

    cummax = scans.cummax
    cummin = scans.cummin
    cumprod = scans.cumprod
    cumprod_ = in_place(cumprod)
    cumsum = scans.cumsum
    cumsum_ = in_place(cumsum)
    diff = scans.diff

    argsort = sorting.argsort
    bincount = sorting.bincount
    histc = sorting.histc
    kthvalue = sorting.kthvalue
    median = sorting.median
    mode = sorting.mode
    quantile = sorting.quantile
    sort = sorting.sort
    topk = sorting.topk
    unique = sorting.unique
    unique_consecutive = sorting.unique_consecutive

    corrcoef = statistics.corrcoef
    cov = statistics.cov
    dist = statistics.dist
    norm = statistics.norm
    renorm = statistics.renorm
    renorm_ = in_place(renorm)
    std = statistics.std
    var = statistics.var

    acos = arccos = transcendental.acos
    acos_ = arccos_ = in_place(acos)
    acosh = arccosh = transcendental.acosh
    acosh_ = arccosh_ = in_place(acosh)
    asin = arcsin = transcendental.asin
    asin_ = arcsin_ = in_place(asin)
    asinh = arcsinh = transcendental.asinh
    asinh_ = arcsinh_ = in_place(asinh)
    atan = arctan = transcendental.atan
    atan_ = arctan_ = in_place(atan)
    atan2 = arctan2 = transcendental.atan2
    atan2_ = arctan2_ = in_place(atan2)
    atanh = arctanh = transcendental.atanh
    atanh_ = arctanh_ = in_place(atanh)
    ceil = transcendental.ceil
    ceil_ = in_place(ceil)
    cos = transcendental.cos
    cos_ = in_place(cos)
    cosh = transcendental.cosh
    cosh_ = in_place(cosh)
    deg2rad = transcendental.deg2rad
    erf = transcendental.erf
    erf_ = in_place(erf)
    erfc = transcendental.erfc
    erfc_ = in_place(erfc)
    erfinv = transcendental.erfinv
    erfinv_ = in_place(erfinv)
    exp = transcendental.exp
    exp_ = in_place(exp)
    exp2 = transcendental.exp2
    exp2_ = in_place(exp2)
    expm1 = transcendental.expm1
    expm1_ = in_place(expm1)
    floor = transcendental.floor
    floor_ = in_place(floor)
    frac = transcendental.frac
    frac_ = in_place(frac)
    hypot = transcendental.hypot
    hypot_ = in_place(hypot)
    log = transcendental.log
    log_ = in_place(log)
    log10 = transcendental.log10
    log10_ = in_place(log10)
    log1p = transcendental.log1p
    log1p_ = in_place(log1p)
    log2 = transcendental.log2
    log2_ = in_place(log2)
    logaddexp = transcendental.logaddexp
    logit = transcendental.logit
    logit_ = in_place(logit)
    rad2deg = transcendental.rad2deg
    round = transcendental.round
    round_ = in_place(round)
    rsqrt = transcendental.rsqrt
    rsqrt_ = in_place(rsqrt)
    sigmoid = transcendental.sigmoid
    sigmoid_ = in_place(sigmoid)
    sin = transcendental.sin
    sin_ = in_place(sin)
    sinc = transcendental.sinc
    sinh = transcendental.sinh
    sinh_ = in_place(sinh)
    sqrt = transcendental.sqrt
    sqrt_ = in_place(sqrt)
    tan = transcendental.tan
    tan_ = in_place(tan)
    tanh = transcendental.tanh
    tanh_ = in_place(tanh)
    trunc = fix = transcendental.trunc
    trunc_ = fix_ = in_place(trunc)
    xlogy = transcendental.xlogy
    xlogy_ = in_place(xlogy)

    broadcast_to = views.broadcast_to
    chunk = views.chunk
    expand = views.expand
    expand_as = views.expand_as
    flatten = views.flatten
    movedim = moveaxis = views.movedim
    narrow = views.narrow
    permute = views.permute
    ravel = views.ravel
    reshape = views.reshape
    reshape_as = views.reshape_as
    select = views.select
    split_with_sizes = views.split_with_sizes
    squeeze = views.squeeze
    swapaxes = views.swapaxes
    t = views.t
    tensor_split = views.tensor_split
    transpose = swapdims = views.transpose
    unbind = views.unbind
    unflatten = views.unflatten
    unsqueeze = views.unsqueeze
    view = views.view
    view_as = views.view_as

    new_empty = copying.like_self(creation.empty)
    new_full = copying.like_self(creation.full)
    new_ones = copying.like_self(creation.ones)
    new_tensor = copying.like_self(creation.tensor)
    new_zeros = copying.like_self(creation.zeros)

    squeeze_ = in_place_view(squeeze)
    t_ = in_place_view(t)
    transpose_ = in_place_view(transpose)
    unsqueeze_ = in_place_view(unsqueeze)

    bfloat16 = copying.converter(dtypes.bfloat16)
    bool = copying.converter(dtypes.bool_)
    byte = copying.converter(dtypes.uint8)
    char = copying.converter(dtypes.int8)
    double = copying.converter(dtypes.float64)
    float = copying.converter(dtypes.float32)
    half = copying.converter(dtypes.float16)
    int = copying.converter(dtypes.int32)
    long = copying.converter(dtypes.int64)
    short = copying.converter(dtypes.int16)

    new = tensor_types.new
    type = tensor_types.type_

    def where(self: Any, condition: Tensor, other: Operand) -> Tensor:
        return comparison.where(condition, self, other)

    def split(
        self: Any, split_size: builtins.int | Sequence[builtins.int], dim: builtins.int = 0
    ) -> tuple[Tensor, ...]:
        return views.split(self, split_size, dim)

    @property
    def T(self: Any) -> Tensor:
        return views.permute(self, range(self.ndim)[::-1])

    @property
    def mT(self: Any) -> Tensor:
        require_rank("mT", self, 2)
        return views.transpose(self, -2, -1)
