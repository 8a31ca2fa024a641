"""Scripts ask about Apple's GPUs when they choose a device. minidl has no backend for them."""


def is_available() -> bool:
    return False


is_built = is_available
