"""Stored files: their formats and migrations, and the layout of a run directory."""
