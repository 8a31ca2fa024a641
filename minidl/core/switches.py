"""Process-wide choices between speed, accuracy and repeatability."""

from dataclasses import dataclass

from minidl.core.primitives import Precision


@dataclass
class Switches:
    conv_precision: Precision = "high"
    matmul_precision: Precision = "highest"
    benchmark: bool = False
    deterministic: bool = False
    detect_anomaly: bool = False
    check_nan: bool = True  # while anomalies are detected

    @property
    def autotune(self) -> bool:
        """Whether a backend may choose kernels by timing them, which can change the bits from run to run."""
        return self.benchmark and not self.deterministic

    @autotune.setter
    def autotune(self, enabled: bool) -> None:
        self.benchmark = enabled

    def snapshot(self) -> tuple[object, ...]:
        """What a traced program depends on."""
        return self.conv_precision, self.matmul_precision, self.benchmark, self.deterministic


switches = Switches()


def _precision(name: str, precision: str) -> Precision:
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"{name}: precision must be 'highest', 'high' or 'medium', got {precision!r}")
    return "highest" if precision == "highest" else "high"  # "medium" permits less than TF32 but doesn't demand it


def set_float32_conv_precision(precision: str) -> None:
    """With "high", the default, float32 convolutions may round their operands to TF32. With "highest" they may not."""
    switches.conv_precision = _precision("set_float32_conv_precision", precision)


def set_float32_matmul_precision(precision: str) -> None:
    """With "high", float32 matrix products may round their operands to TF32. The default is "highest"."""
    switches.matmul_precision = _precision("set_float32_matmul_precision", precision)


def get_float32_conv_precision() -> Precision:
    return switches.conv_precision


def get_float32_matmul_precision() -> Precision:
    return switches.matmul_precision


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Every kernel repeats its bits already. This also rules out autotuning, which may choose another kernel."""
    switches.deterministic = bool(mode)


def are_deterministic_algorithms_enabled() -> bool:
    return switches.deterministic
