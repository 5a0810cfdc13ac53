"""Continuous batching: which sequences run in each round."""
