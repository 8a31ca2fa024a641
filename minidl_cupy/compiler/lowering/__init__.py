"""Gives each value of a fused program a layout and a slot, and each group its launches."""
