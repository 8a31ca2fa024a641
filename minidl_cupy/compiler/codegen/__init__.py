"""Fused groups to CUDA. The generated part is a Body struct; the headers here hold all that is written by hand."""
