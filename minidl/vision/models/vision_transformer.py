"""The Vision Transformer, which classifies by a class token."""

from functools import partial

from minidl import nn, ops
from minidl.core.errors import ShapeError
from minidl.nn.modules.loading import KeyRenaming
from minidl.tensor import Tensor
from minidl.vision.models.initialization import initialize
from minidl.vision.models.weights import Builder, Weights, WeightsEnum
from minidl.vision.ops.layers import MakeLayer

_HALVES = (0.5, 0.5, 0.5)
_FROM_TIMM = {
    r"^cls_token": "class_token",
    r"^pos_embed": "encoder.pos_embedding",
    r"^patch_embed\.proj": "conv_proj",
    r"^norm": "encoder.ln",
    r"^head": "heads.head",
    r"^blocks\.": "encoder.layers.encoder_layer_",
    r"norm(\d)": r"ln_\1",
    r"attn\.qkv\.": "self_attention.in_proj_",
    r"attn\.proj": "self_attention.out_proj",
    r"mlp\.fc1": "mlp.0",
    r"mlp\.fc2": "mlp.3",
}
# torchvision's published files have these older keys.
_OLDER_MLP_KEYS = {
    f"linear_{old}.{part}": f"{new}.{part}" for old, new in ((1, 0), (2, 3)) for part in ("weight", "bias")
}


class EncoderBlock(nn.Module):
    def __init__(
        self,
        num_heads: int,
        hidden_dim: int,
        mlp_dim: int,
        dropout: float,
        attention_dropout: float,
        norm_layer: MakeLayer,
    ) -> None:
        super().__init__()
        self.ln_1 = norm_layer(hidden_dim)
        self.self_attention = nn.MultiheadAttention(hidden_dim, num_heads, attention_dropout, batch_first=True)
        self.dropout = nn.Dropout(dropout)
        self.ln_2 = norm_layer(hidden_dim)
        up, down = nn.Linear(hidden_dim, mlp_dim), nn.Linear(mlp_dim, hidden_dim)
        self.mlp = nn.Sequential(up, nn.GELU(), nn.Dropout(dropout), down, nn.Dropout(dropout))
        self.mlp._register_load_state_dict_pre_hook(KeyRenaming(_OLDER_MLP_KEYS))
        for layer in (up, down):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.normal_(layer.bias, std=1e-6)

    def forward(self, input: Tensor) -> Tensor:
        tokens = self.ln_1(input)
        x = input + self.dropout(self.self_attention(tokens, tokens, tokens, need_weights=False)[0])
        return x + self.mlp(self.ln_2(x))


class Encoder(nn.Module):
    def __init__(self, tokens: int, width: int, dropout: float, blocks: list[EncoderBlock], norm: nn.Module) -> None:
        super().__init__()
        self.pos_embedding = nn.Parameter(0.02 * ops.randn(1, tokens, width))
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.Sequential({f"encoder_layer_{at}": block for at, block in enumerate(blocks)})
        self.ln = norm

    def forward(self, input: Tensor) -> Tensor:
        return self.ln(self.layers(self.dropout(input + self.pos_embedding)))


class VisionTransformer(nn.Module):
    def __init__(
        self,
        image_size: int,
        patch_size: int,
        num_layers: int,
        num_heads: int,
        hidden_dim: int,
        mlp_dim: int,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        num_classes: int = 1000,
        representation_size: int | None = None,
        norm_layer: MakeLayer | None = None,
    ) -> None:
        super().__init__()
        if image_size % patch_size:
            raise ValueError(f"VisionTransformer: patch_size={patch_size} must divide image_size={image_size}")
        self.image_size, self.patch_size, self.hidden_dim = image_size, patch_size, hidden_dim
        self.num_classes, self.seq_length = num_classes, (image_size // patch_size) ** 2 + 1
        norm = norm_layer or partial(nn.LayerNorm, eps=1e-6)
        self.conv_proj = nn.Conv2d(3, hidden_dim, patch_size, stride=patch_size)
        self.class_token = nn.Parameter(ops.zeros(1, 1, hidden_dim))
        blocks = [
            EncoderBlock(num_heads, hidden_dim, mlp_dim, dropout, attention_dropout, norm) for _ in range(num_layers)
        ]
        self.encoder = Encoder(self.seq_length, hidden_dim, dropout, blocks, norm(hidden_dim))
        extra = {}
        if representation_size is not None:
            extra = {"pre_logits": nn.Linear(hidden_dim, representation_size), "act": nn.Tanh()}
        self.heads = nn.Sequential({**extra, "head": nn.Linear(representation_size or hidden_dim, num_classes)})
        initialize(self.conv_proj, nn.Conv2d, partial(nn.init.trunc_normal_, std=(3 * patch_size**2) ** -0.5))
        initialize(self.heads[:-1], nn.Linear, partial(nn.init.trunc_normal_, std=hidden_dim**-0.5))
        initialize(self.heads[-1], nn.Linear, nn.init.zeros_)

    def _process_input(self, x: Tensor) -> Tensor:
        """The patches as tokens."""
        if x.ndim != 4 or x.shape[2:] != (self.image_size,) * 2:
            raise ShapeError(
                f"VisionTransformer: takes images [N, 3, {self.image_size}, {self.image_size}], got {tuple(x.shape)}"
            )
        return self.conv_proj(x).flatten(2).mT

    def forward(self, x: Tensor) -> Tensor:
        tokens = ops.cat([self.class_token.expand(x.shape[0], -1, -1), self._process_input(x)], 1)
        return self.heads(self.encoder(tokens)[:, 0])


class ViT_B_16_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(None)
    AUGREG_IN21K_FT_IN1K = Weights("timm/vit_base_patch16_224.augreg_in21k_ft_in1k", 248, "bicubic", _HALVES, _HALVES)
    DEFAULT = IMAGENET1K_V1


class ViT_B_32_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(None)
    AUGREG_IN21K_FT_IN1K = Weights("timm/vit_base_patch32_224.augreg_in21k_ft_in1k", 248, "bicubic", _HALVES, _HALVES)
    DEFAULT = IMAGENET1K_V1


class ViT_L_16_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(None, 242)
    AUGREG_IN21K_FT_IN1K = Weights("timm/vit_large_patch16_224.augreg_in21k_ft_in1k", 248, "bicubic", _HALVES, _HALVES)
    DEFAULT = IMAGENET1K_V1


class ViT_L_32_Weights(WeightsEnum):
    IMAGENET1K_V1 = Weights(None)
    DEFAULT = IMAGENET1K_V1


_base = partial(VisionTransformer, image_size=224, num_layers=12, num_heads=12, hidden_dim=768, mlp_dim=3072)
_large = partial(VisionTransformer, image_size=224, num_layers=24, num_heads=16, hidden_dim=1024, mlp_dim=4096)

vit_b_16 = Builder(partial(_base, patch_size=16), ViT_B_16_Weights, _FROM_TIMM)
vit_b_32 = Builder(partial(_base, patch_size=32), ViT_B_32_Weights, _FROM_TIMM)
vit_l_16 = Builder(partial(_large, patch_size=16), ViT_L_16_Weights, _FROM_TIMM)
vit_l_32 = Builder(partial(_large, patch_size=32), ViT_L_32_Weights)
