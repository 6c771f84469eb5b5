"""What all techniques share: the run and its order, the wrapping of steps and layers, the block check, the report."""
