"""The races that tools/benchmark runs."""
