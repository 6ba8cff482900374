"""One nonlinear solver to a file."""
