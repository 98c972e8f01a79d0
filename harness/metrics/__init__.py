"""Confusion counts and the scores derived from them. It does not import torch."""
