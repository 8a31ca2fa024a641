"""PyTorch's profiler: where the time goes, on the host and on the card, as a table or as a trace for Perfetto."""

from minidl.namespaces import missing_names
from minidl.profiler.control import ProfilerActivity, profile, supported_activities, tensorboard_trace_handler
from minidl.profiler.events import DeviceType
from minidl.profiler.labels import record_function
from minidl.profiler.scheduling import ProfilerAction, schedule

__all__ = [
    "DeviceType", "ProfilerAction", "ProfilerActivity", "profile", "record_function", "schedule",
    "supported_activities", "tensorboard_trace_handler",
]  # fmt: skip

__getattr__ = missing_names(globals())
