"""Transformations of traced JAX programs: rewriting, digests and automatic float16."""
