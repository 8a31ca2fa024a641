"""`save` and `load`: nested tensors and plain values in a safetensors file. Loading never runs code."""

from minidl.serialization.checkpoint import load, save
from minidl.serialization.classes import add_safe_globals, safe_globals
from minidl.serialization.structure import CheckpointError

__all__ = ["CheckpointError", "add_safe_globals", "load", "safe_globals", "save"]
