"""The part of serving that runs in the server process. It imports no user's code."""
