"""Solving with a Jacobian."""
