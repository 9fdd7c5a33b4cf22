"""gradplan: an ahead-of-time compiler for whole training steps."""

__version__ = "0.1.0"
