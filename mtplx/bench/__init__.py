"""Workloads, harnesses, plots and reports on logs."""
