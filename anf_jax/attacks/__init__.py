"""Threat models, losses and one file per attack. They know nothing of models or data."""
