"""Packs, checkpoints and downloads. Nothing here reads weights into memory."""
