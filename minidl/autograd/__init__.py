"""Reverse-mode differentiation: a tape, one table of gradient rules, and an engine that walks the tape."""

from minidl.autograd.anomaly import detect_anomaly, set_detect_anomaly
from minidl.autograd.checking import GradcheckError, gradcheck, gradgradcheck
from minidl.autograd.function import Function, FunctionCtx, once_differentiable
from minidl.autograd.functional import backward, grad
from minidl.autograd.modes import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from minidl.autograd.tape import RemovableHandle
from minidl.autograd.variable import Variable
from minidl.namespaces import missing_names

__all__ = [
    "Function",
    "FunctionCtx",
    "GradcheckError",
    "RemovableHandle",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "inference_mode",
    "is_grad_enabled",
    "no_grad",
    "once_differentiable",
    "set_detect_anomaly",
    "set_grad_enabled",
]

__getattr__ = missing_names(globals())
