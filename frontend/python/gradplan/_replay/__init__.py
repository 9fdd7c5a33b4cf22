"""Runs a step's Python on proxies, matches its torch calls against the known paths, and launches their plans.

docs/architecture.md describes the mechanism. Each module may import only those below it:

    by_modules, pulling_back                    modules and later backward passes, as steps of their own
    running                                     one call from beginning to end
    interception, patches, watching             how we get to see what Python does
    lacking, hosting                            what PyTorch runs at a pause
    autograd, functions, reading, data, ...     the calls that need more than an entry
    call, resuming                              the end of a call, and its plan's second half
    pausing                                     reads
    catching_up, replicating, voting            eager, and the other ranks
    matcher, keys                               the entries
    paths, tree                                 what a step has learnt
"""
