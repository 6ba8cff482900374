"""Reading a jaxpr for its mathematics: its scalar formulas, and its degree."""
