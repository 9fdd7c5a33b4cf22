"""Runs a log on the recorder, and makes a trace of that."""
