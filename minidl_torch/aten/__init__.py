"""All that knows ATen's operators: which of them minidl runs, and how a graph of those becomes a program."""

from minidl_torch.aten.decomposing import decompositions
from minidl_torch.aten.partitioning import partition
from minidl_torch.aten.rewriting import rewrite
from minidl_torch.aten.support import why_unsupported
from minidl_torch.aten.table import Precisions, precisions
from minidl_torch.aten.translation import Translation, translate

__all__ = [
    "Precisions", "Translation", "decompositions", "partition", "precisions", "rewrite", "translate", "why_unsupported",
]  # fmt: skip
