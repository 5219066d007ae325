"""Scaling studies: how the train step fares on more devices."""
