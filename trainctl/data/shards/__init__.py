"""Labelled images in tar shards, in WebDataset's layout."""
