"""Our solvers in other frameworks. Each adapter imports its own framework."""
