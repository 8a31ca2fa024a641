"""The plain epilogue of epilogue.cuh."""

from minidl_cupy.device.kernel import Pointer, include, instantiate
from minidl_cupy.tuning.problem import BIAS, Epilogue, Problem


def store_epilogue(problem: Problem, bias: bool = False) -> Epilogue:
    """Adds the bias, if there is one, and writes the result."""
    arguments = (problem.result, BIAS if bias else Pointer(None), problem.shape_of(problem.result)[-1])
    return Epilogue(include("kernels/kit/epilogue.cuh"), instantiate("StoreEpilogue", problem.dtype), arguments)
