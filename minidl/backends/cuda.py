"""`matmul.allow_tf32` is the precision of float32 matrix products."""

from minidl.backends.flags import Flags, flag


class Matmul(Flags):
    allow_tf32 = flag("matmul_precision", "high", "highest")


matmul = Matmul()
