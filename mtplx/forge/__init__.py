"""Training an MTP head for a model that has none."""
