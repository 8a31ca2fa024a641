"""`python -m minidl layers`: times a table of convolution layers on this machine's card."""
