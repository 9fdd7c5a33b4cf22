"""Writes steps as the entries of a plan file, which must also do what Python does around each call."""
