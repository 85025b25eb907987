"""Memory: the pool, its leases, pinning, and how a slab crosses processes."""
