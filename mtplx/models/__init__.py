"""Packs, checkpoints, caches and the layer loop."""
