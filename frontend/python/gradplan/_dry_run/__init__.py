"""Runs a step's Python on its example, with no plan, and puts back what that has changed.

That is how `compile` finds its errors ahead of time, and how a step is made to run with no Python at all.
"""
