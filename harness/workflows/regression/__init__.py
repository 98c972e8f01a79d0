"""`harness check`: compare a fresh measurement with a record."""
