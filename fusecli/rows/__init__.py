"""From a file's tensors to rows of real steps."""
