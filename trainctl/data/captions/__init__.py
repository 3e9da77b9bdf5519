"""Images with their captions, for retrieval: a set in Karpathy's JSON, or a table."""
