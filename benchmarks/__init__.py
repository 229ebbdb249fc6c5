"""Comparisons with PyTorch. docs/speed.md and docs/results.md say how to run them."""
