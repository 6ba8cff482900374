"""Differential and differential-algebraic equations."""
