"""Classes in words: alone, or joined with another model's attributes and examples."""
