"""Checking derivatives and comparing adjoints."""
