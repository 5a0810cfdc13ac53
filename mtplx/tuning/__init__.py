"""Timing in turns, its statistics, and choosing the best settings."""
