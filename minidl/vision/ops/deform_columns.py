"""Deformable convolution's im2col: each tap of each output pixel reads the image between four pixels.

The image is channels-last, with a border of zeros: two rows above it, and one row or column on the other sides. A tap
is then the index of its upper left pixel and two fractions, and needs no bounds check. A tap outside the image reads
the two rows above it.

The gradients are written out. They gather the four pixels again where autograd would keep them, each as large as the
columns, and the image's gradient takes one scatter, which sums in a fixed order.
"""

from typing import Any, NamedTuple

from minidl import ops
from minidl.autograd import Function
from minidl.core.dtypes import compute_dtype
from minidl.core.geometry import Window
from minidl.core.primitives import Scatter
from minidl.nn.functional import pad
from minidl.ops.elementary import gathered, widened
from minidl.tensor import Tensor, apply
from minidl.tracing import composite


class Taps(NamedTuple):
    """Each is [N, output pixels * taps, offset groups, 1]."""

    corner: Tensor
    down: Tensor
    right: Tensor
    scale: Tensor


def _by_tap(values: Tensor, window: Window) -> Tensor:
    """From [N, groups * taps, H', W'] to [N, H', W', *kernel, groups]."""
    return widened(values.unflatten(1, (values.shape[1] // window.taps, *window.kernel))).permute(0, 4, 5, 2, 3, 1)


def _by_pixel(values: Tensor, window: Window) -> Tensor:
    """From [N, output pixels * taps, groups, parts] to [N, groups * taps * parts, H', W']."""
    batch, _, groups, parts = values.shape
    split = values.reshape(batch, *window.output_size, window.taps, groups, parts).transpose(3, 4)
    return split.flatten(3).permute(0, 3, 1, 2)


def _locate(offset: Tensor, mask: Tensor | None, window: Window) -> Taps:
    def steps(count: int, axis: int) -> Tensor:
        return ops.arange(count, device=offset.device).reshape(count, *(1,) * (5 - axis))

    cells, fractions, inside = [], [], []
    for at, axis in enumerate(window.axes):
        start = steps(axis.output, 1 + at) * axis.stride + steps(axis.kernel, 3 + at) * axis.dilation - axis.before
        position = (_by_tap(offset[:, at::2], window) + start).clamp(-2, axis.input)
        cell = position.detach().floor()
        inside.append((cell >= -1) & (cell < axis.input))
        cells.append(cell.where(inside[-1], 0).long())
        fractions.append(position - cell)
    (_, width), (rows, columns) = window.input_size, window.output_size
    # Taps outside are spread along the top row, because the scatter gives all that meet in a pixel to one thread.
    elsewhere = (steps(rows, 1) + steps(columns, 2)) % (width + 1)
    corner = ops.where(inside[0] & inside[1], (cells[0] + 2) * (width + 2) + cells[1] + 1, elsewhere)
    found = [corner, *fractions, ops.ones_like(fractions[0]) if mask is None else _by_tap(mask, window)]
    return Taps(*(values.flatten(1, 4)[..., None] for values in found))


def _four_pixels(input: Tensor, corner: Tensor) -> list[Tensor]:
    """Upper left, upper right, lower left and lower right, as [N, output pixels * taps, groups, C / groups]."""
    (batch, channels, height, width), groups = input.shape, corner.shape[2]
    bordered = pad(input.permute(0, 2, 3, 1).flatten(2), (channels, channels, 2, 1))
    image = bordered.reshape(batch, (height + 3) * (width + 2), groups, channels // groups)
    return [widened(gathered(image, 1, corner + shift, in_range=True)) for shift in (0, 1, width + 2, width + 3)]


def _between(first: Tensor, second: Tensor, fraction: Tensor) -> Tensor:
    return first * (1 - fraction) + second * fraction


@composite
def _columns(input: Tensor, offset: Tensor, mask: Tensor | None, window: Window) -> Tensor:
    taps = _locate(offset, mask, window)
    a, b, c, d = _four_pixels(input, taps.corner)
    upper, lower = _between(a, b, taps.right), _between(c, d, taps.right)
    return (_between(upper, lower, taps.down) * taps.scale).to(input.dtype)


def _image_gradient(grad: Tensor, taps: Taps, height: int, width: int) -> Tensor:
    """Sums what each of the four pixels gets at the upper left one, and then moves three of the sums over."""
    batch, count, groups, channels = grad.shape
    down, right, scale = (values.reshape(batch * count * groups, 1, 1) for values in taps[1:])
    which = ops.arange(4, device=grad.device)[:, None]
    shares = down.where(which >= 2, 1 - down) * right.where((which & 1) == 1, 1 - right) * scale
    parts = (grad.reshape(len(shares), 1, channels) * shares).to(grad.dtype).reshape(batch, count, groups, 4 * channels)
    zeros = grad.new_zeros(()).expand(batch, (height + 3) * (width + 2), groups, 4 * channels)
    (sums,) = apply(Scatter(1, "add", in_range=True), zeros, taps.corner, parts)
    sums = sums.reshape(batch, height + 3, width + 2, groups, 2, 2, channels)
    a, b, c, d = (
        widened(sums[:, 2 - row : height + 2 - row, 1 - column : width + 1 - column, :, row, column])
        for row in (0, 1)
        for column in (0, 1)
    )
    return (a + b + c + d).to(grad.dtype).flatten(3).permute(0, 3, 1, 2)


@composite
def _gradients(
    grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor | None, window: Window, wanted: tuple[bool, ...]
) -> list[Tensor | None]:
    taps, found = _locate(offset, mask, window), list[Tensor | None]([None] * 3)
    if wanted[0]:
        found[0] = _image_gradient(grad, taps, *window.input_size)
    a, b, c, d = _four_pixels(input, taps.corner)
    upper, lower = _between(a, b, taps.right), _between(c, d, taps.right)

    def total(slope: Tensor) -> Tensor:
        return (slope * grad).sum(3, keepdim=True, dtype=compute_dtype(grad.dtype))

    if wanted[1]:
        slopes = lower - upper, _between(b - a, d - c, taps.down)
        found[1] = _by_pixel(ops.cat([total(slope) * taps.scale for slope in slopes], 3), window).to(offset.dtype)
    if wanted[2]:
        found[2] = _by_pixel(total(_between(upper, lower, taps.down)), window).to(offset.dtype)
    return found


class DeformColumns(Function):
    """(input, offset, mask, window) -> [N, output pixels * taps, offset groups, C / offset groups]."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, offset: Tensor, mask: Tensor | None, window: Window) -> Tensor:
        ctx.save_for_backward(input, offset, mask)
        ctx.window = window
        return _columns(input, offset, mask, window)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, offset, mask = ctx.saved_tensors
        return *_gradients(grad, input, offset, mask, ctx.window, ctx.needs_input_grad), None
