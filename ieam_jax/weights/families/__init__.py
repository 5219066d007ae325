"""The backbone families, each registered by one module."""
