"""Scalar formulas as one graph, which JAX sees as one operation.

A model of a few hundred rate laws is thousands of equations to JAX, and each derivative
of it several times as many. As a graph it is differentiated in milliseconds, its Jacobian
is sparse by construction, and a kernel is written straight from it.
"""
