"""The card: what is asked of it, NVRTC and its cache, and launches."""
