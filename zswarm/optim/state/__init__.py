"""The state of the model, the optimizer and the scheduler: as tensors, and as checkpoints."""
