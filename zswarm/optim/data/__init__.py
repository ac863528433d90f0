"""`zswarm.DataLoader`: loads the samples that `protocol/training/data/` hands out."""
