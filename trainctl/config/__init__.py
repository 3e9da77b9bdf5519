"""Composing a config from files and the command line, validating it, and building a `Job` from it."""
