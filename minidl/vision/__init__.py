"""Models, data sets, transforms and operators for images, under torchvision's names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from minidl.namespaces import missing

__all__ = ["datasets", "models", "ops", "transforms", "utils"]

if TYPE_CHECKING:
    from minidl.vision import datasets, models, ops, transforms, utils
else:

    def __getattr__(name: str) -> Any:
        if name in __all__:  # on first use, since models and ops need no Pillow
            return import_module(f"minidl.vision.{name}")
        raise missing("minidl.vision", name, __all__)
