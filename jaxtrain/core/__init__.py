"""Pure JAX, no I/O: everything that happens within a step."""
