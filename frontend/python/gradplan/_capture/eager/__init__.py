"""Runs a log in PyTorch."""
