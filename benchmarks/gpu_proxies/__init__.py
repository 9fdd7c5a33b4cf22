"""Counts that stand in for a step's speed on a GPU."""
