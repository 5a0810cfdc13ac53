"""Tokens to text, stop strings and statistics."""
