"""The part of serving that runs in the model process."""
