"""Fused programs to launches. Pure: it needs the inputs' layouts and the card's facts, and no card."""
