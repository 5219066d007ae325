"""Devices, precision, memory and sharding."""
