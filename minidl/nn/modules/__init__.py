"""Module and the layers, under PyTorch's file names, which scripts import private bases such as `_BatchNorm` from."""
