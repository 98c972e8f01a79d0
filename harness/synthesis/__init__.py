"""Generate forgeries from authentic images."""
