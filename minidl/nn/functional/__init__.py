"""The layers' computations, as functions."""

from minidl.namespaces import missing_names
from minidl.nn.functional.activation import (
    celu,
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_softmax,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    silu,
    softmax,
    softplus,
    softsign,
    threshold,
)
from minidl.nn.functional.adaptive_pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
)
from minidl.nn.functional.attention import scaled_dot_product_attention
from minidl.nn.functional.borrowed_kernels import (
    as_one_row,
    laid_out,
    of_interpolate,
    of_max_pool1d,
    of_max_pool3d,
)
from minidl.nn.functional.classification import cross_entropy, nll_loss
from minidl.nn.functional.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from minidl.nn.functional.distance import (
    cosine_embedding_loss,
    margin_ranking_loss,
    normalize,
    pairwise_distance,
    triplet_margin_loss,
)
from minidl.nn.functional.dropout import dropout, dropout1d, dropout2d, dropout3d
from minidl.nn.functional.linear import embedding, linear, one_hot
from minidl.nn.functional.loss import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from minidl.nn.functional.multihead import multi_head_attention_forward
from minidl.nn.functional.normalization import (
    batch_norm,
    group_norm,
    instance_norm,
    layer_norm,
    local_response_norm,
    rms_norm,
)
from minidl.nn.functional.padding import pad
from minidl.nn.functional.pooling import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    max_unpool1d,
    max_unpool2d,
    max_unpool3d,
)
from minidl.nn.functional.rearranging import channel_shuffle, fold, pixel_shuffle, pixel_unshuffle, unfold
from minidl.nn.functional.resizing import interpolate, upsample, upsample_bilinear, upsample_nearest
from minidl.nn.functional.warping import affine_grid, grid_sample
from minidl.ops import cosine_similarity, relu_, sigmoid, tanh

adaptive_avg_pool1d = laid_out(as_one_row, adaptive_avg_pool1d)
adaptive_max_pool1d = laid_out(as_one_row, adaptive_max_pool1d)
avg_pool1d = laid_out(as_one_row, avg_pool1d)
interpolate = laid_out(of_interpolate, interpolate)
max_pool1d = laid_out(of_max_pool1d, max_pool1d)
max_pool3d = laid_out(of_max_pool3d, max_pool3d)
upsample = laid_out(of_interpolate, upsample)

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "affine_grid", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm",
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "celu", "channel_shuffle", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cosine_embedding_loss", "cosine_similarity",
    "cross_entropy", "dropout", "dropout1d", "dropout2d", "dropout3d", "elu", "embedding", "fold", "gelu", "glu",
    "grid_sample", "group_norm", "hardsigmoid", "hardswish", "hardtanh", "huber_loss", "instance_norm", "interpolate",
    "kl_div", "l1_loss", "layer_norm", "leaky_relu", "linear", "local_response_norm", "log_softmax", "logsigmoid",
    "margin_ranking_loss", "max_pool1d", "max_pool2d", "max_pool3d", "max_unpool1d", "max_unpool2d", "max_unpool3d",
    "mish", "mse_loss", "multi_head_attention_forward", "nll_loss", "normalize", "one_hot", "pad", "pairwise_distance",
    "pixel_shuffle", "pixel_unshuffle", "prelu", "relu", "relu6", "relu_", "rms_norm", "scaled_dot_product_attention",
    "selu", "sigmoid", "silu", "smooth_l1_loss", "softmax", "softplus", "softsign", "tanh", "threshold",
    "triplet_margin_loss", "unfold", "upsample", "upsample_bilinear", "upsample_nearest",
]  # fmt: skip

__getattr__ = missing_names(globals())
