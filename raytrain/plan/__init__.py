"""Pure functions of (seed, step): which tasks, which samples, at what rate."""
