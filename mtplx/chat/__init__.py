"""Conversations, and how a model's chat template turns one into a prompt."""
