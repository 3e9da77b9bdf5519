"""The engine from Python: built objects in place of a composed config."""
