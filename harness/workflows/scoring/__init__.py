"""`harness score`: score the predictions of an external tool."""
