"""The matrix product, and its main loops, which convolutions share. README.md describes them."""
