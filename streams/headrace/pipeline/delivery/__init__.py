"""Bringing records to the allocator and the processor: by Faust, or by plain loops."""
