"""Fused groups to CUDA. The generated part is a Body struct; cuda/fused/ holds all that is written by hand."""
