"""Runs our CUDA kernels on the CPU: g++ compiles them with `ptx.cuh` replaced by this folder's."""

from tests.emulator.device import AMPERE, BLACKWELL, HOPPER, TURING, EmulatedDevice, emulated_device

__all__ = ["AMPERE", "BLACKWELL", "HOPPER", "TURING", "EmulatedDevice", "emulated_device"]
