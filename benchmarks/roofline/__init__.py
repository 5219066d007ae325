"""A roofline model of an H100, applied to the kernels of a compiled step. See docs/gpu.md."""
