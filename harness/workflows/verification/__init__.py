"""`harness verify`: check a detector against the contract."""
