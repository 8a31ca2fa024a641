import re

import pytest

from minidl_cupy.device.capabilities import CAPABILITIES, capabilities_of
from minidl_cupy.device.cubins import CompileError, compile_kernel
from minidl_cupy.device.headers import HEADER_FOLDER
from tests.cards import RTX_5090, T4
from tests.emulator import AMPERE, BLACKWELL, HOPPER, TURING, emulated_device
from tests.minidl_cupy.kernels.conv.harness import make_problem, plans_of

DENSE = make_problem("forward", (5, 13, 19, 32), (32, 3, 3, 32), padding=1)


def test_a_card_with_no_row_takes_the_one_before_and_only_hopper_has_wgmma():
    assert capabilities_of(103) is CAPABILITIES[100] and capabilities_of(121) is CAPABILITIES[120]
    assert [architecture for architecture, has in CAPABILITIES.items() if has.wgmma] == [90]


def test_no_planner_or_header_tests_a_cards_number():
    planners = [path for folder in ("kernels", "compiler") for path in (HEADER_FOLDER / folder).rglob("*.py")]
    texts = {path: path.read_text() for path in (*planners, *HEADER_FOLDER.rglob("*.cuh"))}
    assert not [path for path, text in texts.items() if re.search(r"\.architecture\b|__CUDA_ARCH", text)]
    tested = {name for text in texts.values() for name in re.findall(r"#(?:el)?if .*?\b(HAS_\w+)", text)}
    assert tested and tested <= CAPABILITIES[90].macros.keys()  # a misspelt one would count as 0


def test_blocks_fit_beside_what_the_driver_reserves_for_each():
    assert T4.blocks_that_fit(32 << 10) == 2
    assert [RTX_5090.blocks_that_fit(size << 10) for size in (49, 50, 99, 100)] == [2, 1, 1, 0]


@pytest.mark.parametrize(
    ("planned", "family", "gpu", "lacking"), [(BLACKWELL, "narrow", AMPERE, "tma"), (HOPPER, "wgmma", TURING, "wgmma")]
)
def test_the_emulator_refuses_what_its_card_lacks(planned, family, gpu, lacking):
    with pytest.raises(CompileError, match=f"{lacking}, which sm_{gpu.architecture} lacks"):
        emulated_device(gpu).prepare([plans_of(DENSE, planned, family)[0].launches[0].kernel])


def test_tma_is_one_instruction_on_a_geforce_and_not_a_call_into_the_driver():
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs NVRTC")
    kernel = plans_of(DENSE, RTX_5090, "narrow")[0].launches[0].kernel
    assert "TmaLoader" in kernel.operation.name and b"__cuda_syscall" not in compile_kernel(kernel, 120).cubin
