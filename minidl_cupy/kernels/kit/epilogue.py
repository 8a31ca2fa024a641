"""The plain epilogue of epilogue.cuh."""

from minidl_cupy.device.headers import header
from minidl_cupy.device.kernel import Fields, Pointer
from minidl_cupy.tuning.problem import BIAS, Epilogue, Problem

_EPILOGUE = header("kernels/kit/epilogue.cuh")


def store_epilogue(problem: Problem, bias: bool = False) -> Epilogue:
    """Adds the bias, if there is one, and writes the result."""
    result, bias_values = problem.result, BIAS if bias else Pointer(None)
    params = Fields(output=result, bias_values=bias_values, columns=problem.shape_of(result)[-1])
    return Epilogue(_EPILOGUE.StoreEpilogue(problem.dtype), params)
