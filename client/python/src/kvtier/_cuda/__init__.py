"""The worker's side of sharing and copying device memory, through the CUDA driver."""
