"""Sparse factorisations on the host.

These modules import plain `scipy`, which loads its parts when they are first used.
"""
