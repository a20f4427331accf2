"""The real informer, allocator and binder, in virtual time and under seeded faults."""
