"""Reads the files of `torch.save` without PyTorch. The pickle in them is parsed as data, and never run."""
