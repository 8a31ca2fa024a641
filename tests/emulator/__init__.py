"""Runs our CUDA kernels on the CPU: g++ compiles them with `ptx.cuh` replaced by this folder's."""

from tests.emulator.device import AMPERE, HOPPER, TURING, EmulatedDevice, emulated_device

__all__ = ["AMPERE", "HOPPER", "TURING", "EmulatedDevice", "emulated_device"]
