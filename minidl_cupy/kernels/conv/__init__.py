"""Convolution on the card: problem -> plan -> launch."""
