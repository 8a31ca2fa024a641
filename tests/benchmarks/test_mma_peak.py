from benchmarks.mma_peak import cases, peak_case
from minidl.core.dtypes import bfloat16
from tests.cards import A100
from tests.minidl_cupy.kernels.conv.test_nvrtc import check_reports


def test_the_peak_kernel_keeps_its_operands_in_registers():
    planned, _ = peak_case(A100, bfloat16)
    check_reports([planned.plans[0].launches[0].kernel], A100.architecture)


def test_wide_layers_are_dense_and_have_several_taps():
    names = {name.split()[0] for name in cases(A100, bfloat16)["Wide layers"]}
    assert {"3x3-128", "tcn-d8"} <= names and names.isdisjoint({"3x3-64", "1x1-1024-256", "resnext-512"})
