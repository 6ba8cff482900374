"""Differentiate through roots, fixed points, fits, stiff ODEs and DAEs."""
