"""Parametrization with readable test names."""

from collections.abc import Iterable
from typing import Any

import pytest

from minidl.core.dtypes import DType


def _label(value: Any) -> str:
    if isinstance(value, DType):
        return value.name
    return value.__name__ if isinstance(value, type) else str(value).replace(" ", "")


def each(names: str, values: Iterable[Any]) -> pytest.MarkDecorator:
    """`pytest.mark.parametrize`. A dict's keys name its cases."""
    if isinstance(values, dict):
        return pytest.mark.parametrize(names, list(values.values()), ids=list(values))
    return pytest.mark.parametrize(names, list(values), ids=_label)
