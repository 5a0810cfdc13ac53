"""Train a general head for SmolLM2 on an NVIDIA GPU. docs/forging.md has the commands."""
