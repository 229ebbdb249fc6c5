"""A workdir, and the jobs that fill it."""
