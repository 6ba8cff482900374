"""Sparse factorisations on the host."""
