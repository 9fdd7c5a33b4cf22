"""The torch calls of one path through a step, and the proxies that stand for their results."""
