"""Pretrained weights: which file of the Hugging Face Hub each name stands for, and how a model gets them."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any, Generic, TypeVar

from minidl import nn
from minidl.serialization import load
from minidl.vision.extra import needs_extra

Model = TypeVar("Model", bound=nn.Module)
Renaming = Mapping[str, str | Callable[[re.Match[str]], str]]  # patterns for the Hub's keys, applied in order

CLASSES = 1000
_CLASS_NAMES = "microsoft/resnet-50"  # its configuration lists ImageNet's classes, each with its synonyms
_HOMONYMS = {134: "crane bird", 639: "maillot tank suit"}


@dataclass(frozen=True)
class Weights:
    """A repository on the Hub, or None if it lacks these weights, and how they expect a photo to be prepared."""

    repository: str | None
    resize_size: int = 256
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_size: int = 224


def _download(repository: str, name: str) -> Path:
    with needs_extra():
        from huggingface_hub import hf_hub_download
    return Path(hf_hub_download(repository, name))


class WeightsEnum(Enum):
    """The weights of one model. A name that torchvision has means its very numbers; others have names of their own."""

    def __repr__(self) -> str:
        return str(self)

    @classmethod
    def verify(cls, obj: Any) -> Any:
        """The member that `obj` is or names, or None for None."""
        found = cls.__members__.get(obj.removeprefix(f"{cls.__name__}.")) if isinstance(obj, str) else obj
        if obj is not None and not isinstance(found, cls):
            raise ValueError(
                f"weights must be None or one of {cls.__name__}: {', '.join(cls.__members__)}, got {obj!r}"
            )
        return found

    @property
    def meta(self) -> dict[str, Any]:
        """Has "categories", the names of the classes. They are downloaded too."""
        labels = json.loads(_download(_CLASS_NAMES, "config.json").read_bytes())["id2label"]
        return {"categories": [_HOMONYMS.get(at, labels[str(at)].partition(",")[0]) for at in range(CLASSES)]}

    def transforms(self) -> nn.Module:
        """What turns a photo into the model's input."""
        from minidl.vision.transforms.fixed import ImageClassification  # needs Pillow

        own = self.value
        return ImageClassification(own.crop_size, own.resize_size, own.mean, own.std, own.interpolation)

    def _file(self) -> Path:
        if self.value.repository is None:
            others = [
                f"weights={other.name!r} is {other.value.repository}" for other in type(self) if other.value.repository
            ]
            raise ValueError(
                f"the Hugging Face Hub does not have torchvision's {self}. Download its .pth file and call "
                f"model.load_state_dict(minidl.load(path)){''.join(f'; or {other}' for other in others)}"
            )
        return _download(self.value.repository, "model.safetensors")


def _renamed(key: str, renaming: Renaming) -> str:
    for pattern, replacement in renaming.items():
        key = re.sub(pattern, replacement, key)
    return key


class Builder(Generic[Model]):
    """Makes a model, such as `resnet50(weights="DEFAULT")`. Other keywords go to the model's class."""

    def __init__(
        self, make: Callable[..., Model], weights: type[WeightsEnum], renaming: Renaming | None = None
    ) -> None:
        self._make, self.weights, self._renaming = make, weights, renaming or {}
        self.__name__ = weights.__name__.removesuffix("_Weights").lower()

    def __call__(
        self, pretrained: bool = False, progress: bool = True, *, weights: Any = None, **options: Any
    ) -> Model:
        if not isinstance(pretrained, int | None):
            raise TypeError(f"{self.__name__}: name the argument, as in weights={pretrained!r}")
        chosen = self.weights.verify(next(iter(self.weights)) if pretrained and weights is None else weights)
        if chosen is None:
            return self._make(**options)
        if options.get("num_classes", CLASSES) != CLASSES:
            raise ValueError(
                f"{self.__name__}: {chosen} has {CLASSES} classes, got num_classes={options['num_classes']}; "
                "load it first, and then replace the last layer"
            )
        saved = load(chosen._file())
        with nn.init.without_draws():
            model = self._make(**options)
        own, state = model.state_dict(), {_renamed(key, self._renaming): value for key, value in saved.items()}
        for key in own.keys() & state.keys():
            if state[key].numel() == own[key].numel():  # timm keeps some linear layers as convolutions
                state[key] = state[key].reshape(own[key].shape)
        model.load_state_dict(state)
        return model

    def __repr__(self) -> str:
        return f"<builder of {self.__name__}>"
