"""Visual question answering, as a choice among listed answers."""
