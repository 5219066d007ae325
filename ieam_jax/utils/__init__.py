"""Files, caches, threads and the console."""
