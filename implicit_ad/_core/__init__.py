"""What every solve shares: results, failure, tracing and pytree helpers."""
