"""Consumers of runs: sweeps, tables, scaling studies, reports and export."""
