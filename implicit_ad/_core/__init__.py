"""What every solve shares: flat vectors, tolerances, results and failure."""
