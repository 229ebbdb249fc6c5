"""Latent masking and the counter-attack: classifier in, classifier out."""
