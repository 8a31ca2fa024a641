"""The rules, by kind of operator. Importing a module enters its rules in the table."""

from minidl_torch.aten.operators import movement, numbers, pointwise, products, reductions

__all__ = ["movement", "numbers", "pointwise", "products", "reductions"]
