"""One family of steppers to a file."""
