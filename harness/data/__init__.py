"""From a dataset's files to samples, splits and cached pixels."""
