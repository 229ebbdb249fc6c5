"""Drawing. Each figure takes the runs that it compares, which share its axes and colour scales."""
