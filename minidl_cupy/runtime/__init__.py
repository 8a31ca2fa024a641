"""Compiling, launching and memory: everything between a plan and the card."""
