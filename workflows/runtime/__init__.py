"""Devices, processes, sharding, attention and number formats."""
