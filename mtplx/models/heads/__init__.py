"""The networks that draft: MTP heads, block drafters and draft models."""
