"""How many threads the host computes with. Only NumPy's BLAS uses more than one."""

import operator


def get_num_threads() -> int:
    from threadpoolctl import threadpool_info

    return max((pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"), default=1)


def set_num_threads(count: int, /) -> None:
    from threadpoolctl import threadpool_limits

    if operator.index(count) < 1:
        raise RuntimeError(f"set_num_threads: takes 1 or more, got {count}")
    threadpool_limits(operator.index(count), user_api="blas")
