"""From datasets to batches: order, sharding, workers and the position to resume from."""
