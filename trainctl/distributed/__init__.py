"""Training on several processes: the strategies, their collectives, and where each rank runs."""
