"""Reading tensors from files and writing results to them."""
