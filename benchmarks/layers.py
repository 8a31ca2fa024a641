"""`python -m minidl layers` beside cuDNN, with a chart of both and the floor, and with the layers of timm's models.

python -m benchmarks.layers --dtypes bfloat16 float16 float32 --tuned --chart layers.png
python -m benchmarks.layers --models convnext_tiny --batches 32 1
python -m benchmarks.layers --only resnet --also mma
"""

import argparse
from pathlib import Path

from benchmarks.layer_chart import draw_chart
from benchmarks.shapes import model_layers
from minidl_cupy.benchmark.command import add_options, card, run
from minidl_cupy.benchmark.table import table_layers
from minidl_torch.benchmark.cudnn import CudnnTimer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_options(parser)
    parser.add_argument("--models", nargs="+", help="take the layers of these timm models, not the table's")
    parser.add_argument("--batches", nargs="+", type=int, default=[32, 1], help="for --models")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()

    layers = (
        [layer for model in options.models for layer in model_layers(model, options.batches)]
        if options.models
        else table_layers(options.table)
    )
    timer = CudnnTimer(card())
    rows = run(layers, timer, options)
    if options.chart:
        draw_chart(rows, timer.title(), options.chart)


if __name__ == "__main__":
    main()
