"""Roots, fixed points, minima and fits."""
