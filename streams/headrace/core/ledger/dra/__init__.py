"""Dynamic Resource Allocation: pools of devices, the claims that hold them, and the allocator."""
