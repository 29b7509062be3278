"""Logging, atomic files, devices, hub access, optional imports and model sizes."""
