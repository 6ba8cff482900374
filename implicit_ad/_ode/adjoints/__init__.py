"""How an ODE solve is differentiated."""
