"""The distributions that augmentation code samples from. They draw from the default stream."""

from minidl.distributions.beta import Beta
from minidl.distributions.normal import Normal
from minidl.distributions.uniform import Uniform
from minidl.namespaces import missing_names

__all__ = ["Beta", "Normal", "Uniform"]

__getattr__ = missing_names(globals())
