"""The papers' tables, and sweeps."""
