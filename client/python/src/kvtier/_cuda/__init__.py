"""The worker's side of sharing device memory and events, through the CUDA driver."""
