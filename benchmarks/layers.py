"""Times the three convolution passes beside cuDNN, and prints a table and draws a chart of both and the floor.

python -m benchmarks.layers --dtypes bfloat16 float16 float32 --tuned --chart layers.png
python -m benchmarks.layers --models convnext_tiny --batches 32 1
python -m benchmarks.layers --only resnet --also mma
"""

import argparse
import csv
import sys
from pathlib import Path

import cupy
import torch

import minidl_cupy
from benchmarks.layer_report import Row, draw_chart, print_report
from benchmarks.shapes import TABLE, Layer, model_layers, table_layers
from benchmarks.timing import copies_needed, shared_stream, time_us
from minidl.core import dtypes
from minidl_cupy.device.cupy_device import current_device
from minidl_cupy.kernels.conv.autotune import best_plan, shortlist
from minidl_cupy.kernels.conv.dispatch import candidate_plans
from minidl_cupy.tuning.problem import PASSES, Problem

# Measured ceilings: a large copy, and a large matrix product.
BANDWIDTH = {"H100": 3.0e12, "H200": 4.3e12}
PEAK_FLOPS = {"bfloat16": 790e12, "float16": 790e12, "float32": 395e12}
# Of the result's norm: twice the rounding of one result, or of two TF32 operands.
TOLERANCE = {"bfloat16": 2.0**-8, "float16": 2.0**-10, "float32": 2.0**-9}


def cudnn_pass(layer: Layer, conv_pass: str, x: torch.Tensor, w: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
    stride, padding, dilation, groups = layer.options.values()
    if len(stride) < x.dim() - 2:
        stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
    options = (stride, padding, dilation, False, [0] * len(stride), groups)
    if conv_pass == "forward":
        return torch.ops.aten.convolution(x, w, None, *options)
    wanted = [conv_pass == "input_grad", conv_pass == "weight_grad", False]
    return torch.ops.aten.convolution_backward(dy, x, w, None, *options, wanted)[wanted.index(True)]


def our_pass(layer: Layer, conv_pass: str, x, w, dy, algorithm: str):
    if conv_pass == "forward":
        return minidl_cupy.conv_forward(x, w, **layer.options, algorithm=algorithm)
    if conv_pass == "input_grad":
        return minidl_cupy.conv_input_grad(dy, w, x.shape, **layer.options, algorithm=algorithm)
    return minidl_cupy.conv_weight_grad(x, dy, w.shape, **layer.options, algorithm=algorithm)


def channels_first(tensor: torch.Tensor) -> torch.Tensor:
    """A view in PyTorch's axis order. A 1-D layer is lifted to 2-D, since only then does it stay channels-last."""
    return (tensor.unsqueeze(1) if tensor.dim() == 3 else tensor).movedim(-1, 1)


def algorithms_to_time(problem: Problem, options: argparse.Namespace) -> dict[str, str]:
    plans = candidate_plans(problem, current_device().properties)
    chosen = {"default": plans[0].algorithm}
    if options.tuned:
        minidl_cupy.set_autotune(True)
        chosen["tuned"] = best_plan(problem, current_device()).algorithm
        minidl_cupy.set_autotune(False)
    for name in options.also:
        if matching := [plan for plan in plans if name in (plan.algorithm, plan.family)]:
            chosen[name] = matching[0].algorithm
    return chosen


def measure(layer: Layer, dtype: str, options: argparse.Namespace) -> list[Row]:
    problems = [Problem(conv_pass, layer.geometry, dtypes.from_name(dtype)) for conv_pass in PASSES]
    shapes = [problems[0].shape_of(buffer) for buffer in (*problems[0].operands, problems[0].result)]
    copies = copies_needed(problems[0].nbytes)
    # Small enough that float16 holds the weight gradient's long sums.
    tensors = [
        [torch.randn(shape, device="cuda", dtype=getattr(torch, dtype)) / 2 for shape in shapes] for _ in range(copies)
    ]
    ours = [[cupy.from_dlpack(tensor) for tensor in copy] for copy in tensors]
    layouts = [[[channels_first(tensor) for tensor in copy] for copy in tensors]]
    # Not `contiguous()`: with an axis of size 1 it keeps strides that PyTorch still takes for channels-last.
    layouts.append([[tensor.clone(memory_format=torch.contiguous_format) for tensor in copy] for copy in layouts[0]])
    bandwidth = BANDWIDTH["H200" if "H200" in torch.cuda.get_device_name() else "H100"]
    rows = []
    for problem in problems:
        conv_pass, chosen = problem.conv_pass, algorithms_to_time(problem, options)
        distinct = list(dict.fromkeys(chosen.values()))
        calls = [lambda i, p=conv_pass, layout=layout: cudnn_pass(layer, p, *layout[i]) for layout in layouts]
        calls += [lambda i, p=conv_pass, name=name: our_pass(layer, p, *ours[i], name) for name in distinct]
        with torch.backends.cudnn.flags(enabled=True, benchmark=False, allow_tf32=False):
            expected = cudnn_pass(layer, conv_pass, *(tensor.float() for tensor in layouts[0][0]))
        results = [call(0) for call in calls]
        for name, result in zip(distinct, results[len(layouts) :], strict=True):
            error = float((channels_first(torch.from_dlpack(result)) - expected).norm() / expected.norm())
            if not error <= TOLERANCE[dtype]:
                sys.exit(f"{layer.name} {conv_pass} in {dtype}: {name} is off by {error:.2e} of the result's norm")
        times = time_us(calls, copies)
        floor = 1e6 * max(problem.moved_bytes / bandwidth, layer.geometry.flops / PEAK_FLOPS[dtype])
        for choice, name in chosen.items():
            ours_us = times[len(layouts) + distinct.index(name)]
            rows.append(
                Row(
                    dtype, choice, layer.family, layer.name, conv_pass, name, floor, min(times[: len(layouts)]), ours_us
                )
            )
    return rows


def compile_ahead(layers: list[Layer], options: argparse.Namespace) -> None:
    device, wanted = current_device(), []
    for dtype in options.dtypes:
        for problem in (Problem(p, layer.geometry, dtypes.from_name(dtype)) for layer in layers for p in PASSES):
            plans = candidate_plans(problem, device.properties)
            wanted += shortlist(plans) if options.tuned else plans[:1]
    device.prepare(launch.kernel for plan in wanted for launch in plan.launches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--table", type=Path, default=TABLE)
    parser.add_argument("--models", nargs="+", help="take the layers of these timm models, not the table's")
    parser.add_argument("--batches", nargs="+", type=int, default=[32, 1], help="for --models")
    parser.add_argument("--only", nargs="+", help="families or layers, by name")
    parser.add_argument("--dtypes", nargs="+", choices=PEAK_FLOPS, default=["bfloat16"], help="float32 means TF32")
    parser.add_argument("--tuned", action="store_true", help="also time the autotuner's choice")
    parser.add_argument(
        "--also", nargs="+", default=[], help="also time these algorithms, or the best of these families"
    )
    parser.add_argument("--csv", type=Path)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()

    layers = (
        [layer for model in options.models for layer in model_layers(model, options.batches)]
        if options.models
        else table_layers(options.table)
    )
    layers = [layer for layer in layers if not options.only or {layer.family, layer.name} & set(options.only)]
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = True
    compile_ahead(layers, options)
    torch_stream, cupy_stream = shared_stream()
    rows = []
    with (
        torch.cuda.stream(torch_stream),
        cupy_stream,
        open(options.csv or "/dev/null", "w", newline="", buffering=1) as file,
    ):
        writer = csv.writer(file)
        writer.writerow(Row._fields)
        for dtype in options.dtypes:
            for layer in layers:
                measured = measure(layer, dtype, options)
                writer.writerows(
                    [f"{cell:.1f}" if isinstance(cell, float) else cell for cell in row] for row in measured
                )
                rows += measured
                if torch.cuda.memory_reserved() + cupy.get_default_memory_pool().total_bytes() > 30 << 30:
                    torch.cuda.empty_cache()
                    cupy.get_default_memory_pool().free_all_blocks()
    card = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, "
    card += f"cuDNN {torch.backends.cudnn.version()}, CuPy {cupy.__version__}"
    print(card)
    print_report(rows)
    if options.chart:
        draw_chart(rows, card, options.chart)


if __name__ == "__main__":
    main()
