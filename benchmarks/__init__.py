"""Measurements of speed and memory. docs/results.md has their results."""
