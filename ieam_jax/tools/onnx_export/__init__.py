"""Conversion of a classifier to ONNX, one JAX primitive at a time.

jax2onnx 0.20 is not used because it requires orbax-checkpoint < 0.11.37 and monkeypatches JAX.
"""
