"""Runs a trace's plan in place on PyTorch's tensors."""
