"""Load, build and run detectors."""
