"""One record for many sizes.

Paths that differ only in integers are *samples*. Their log is recorded again at other sizes, and a formula is
fitted to each integer that changes. That makes a *family*. A call at a new size gets its nodes from those
formulas, and runs a plan whose axes are padded to a *bucket*.
"""
