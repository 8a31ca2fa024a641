"""Fused groups to launches. It needs the inputs' layouts and the card's properties, and no card."""
