"""Faster formulations of plain operations on a CPU. `switch.accelerated` is the only way in."""
