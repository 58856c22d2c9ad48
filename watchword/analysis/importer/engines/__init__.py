"""The readers of each engine's policies. Each turns them into chains of `model`'s rules."""
