"""PyTorch's use of GPU memory, as arithmetic: its allocator, traces of allocations, and its attention kernels."""
