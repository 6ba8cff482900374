"""Minima and fits under constraints: an interior-point method, then the active set."""
