"""The runner, and the run directory."""
