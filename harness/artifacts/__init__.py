"""Every stored format, and the keys that name stored jobs. It does not import torch."""
