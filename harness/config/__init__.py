"""YAML files to validated pydantic models. It does not import torch."""
