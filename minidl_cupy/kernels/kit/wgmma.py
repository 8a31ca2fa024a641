"""What the planners know of the wgmma instruction."""


def wgmma_cycles(n: int) -> float:
    """Of one that is `n` wide: the longer of its multiplication and its operands' reads from shared memory."""
    return max(n / 2, 16 + n / 4)
