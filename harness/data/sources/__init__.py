"""List a dataset's files: from a card, from directories, or from list files."""
