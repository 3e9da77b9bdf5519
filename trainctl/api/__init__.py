"""The Python `Trainer`, which takes built objects in place of a composed config."""
