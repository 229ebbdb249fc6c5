"""Backbones that take any first layer, and PyTorch weights."""
