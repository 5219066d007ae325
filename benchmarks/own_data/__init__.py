"""How well the figures for a user's own data hold, on draws from public data sets."""
