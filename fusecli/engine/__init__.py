"""One job: choose tensors and masks, plan from headers, stream blocks."""
