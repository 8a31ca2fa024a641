"""`python -m minidl check`: every family of kernels on this machine's card, against NumPy in float64."""
