"""Running a batch in pieces, and weighting pieces, batches and ranks by their share of the loss."""
