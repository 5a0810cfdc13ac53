"""Decoder layers and their caches."""
