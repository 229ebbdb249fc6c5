"""Objectives, the one step, the loop and checkpoints."""
