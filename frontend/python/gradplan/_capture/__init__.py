"""Turns the torch calls of a step into a trace, which the compiler reads.

Each package may import only those below it:

    tracing, eager   run a log: into a trace, or in PyTorch
    log              the calls of one path, and the proxies that stand for their results
    recorder         turns PyTorch's operators, views and gradients into a graph
    graph            nodes and values, and their form as a trace
    base             what we know of PyTorch and Python
"""
