"""Runs a step's Python on proxies, matches its torch calls against the known paths, and launches their plans.

docs/architecture.md describes the mechanism. Each module may import only those below it:

    pulling_back                                a later backward pass, as a step of its own
    running                                     one call from beginning to end
    interception, patches, watching             how we get to see what Python does
    autograd, functions, reading, data, ...     the calls that need more than an entry
    call                                        pauses and the end of a call
    catching_up, replicating, voting            eager, and the other ranks
    matcher, keys                               the entries
    paths, tree                                 what a step has learnt
"""
