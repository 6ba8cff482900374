"""Discontinuities inside a field: finding them, freezing them and locating them."""
