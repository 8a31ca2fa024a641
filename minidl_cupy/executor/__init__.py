"""Runs lowered programs: memory, streams, graphs, replay, and the backend's six methods."""
