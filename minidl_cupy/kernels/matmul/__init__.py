"""The main loops of a GEMM, which convolutions run with loaders of their own. README.md describes them."""
