"""Batched inference, and the feature cache."""
