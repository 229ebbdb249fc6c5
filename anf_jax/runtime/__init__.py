"""Cores, memory, devices and processes, and the one place that knows CPU from accelerator."""
