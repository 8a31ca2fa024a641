"""The parts that every family of kernels is built from. README.md describes them."""
