"""Builds a Mac's decode rounds without running them. docs/dry-run.md explains the method."""
