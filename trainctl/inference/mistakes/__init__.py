"""Which samples a model gets wrong: the table of `eval --samples`, and the page of `eval --report`."""
