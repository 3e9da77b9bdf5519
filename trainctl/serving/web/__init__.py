"""The part of serving that runs in the web server's process. It imports no user's code."""
