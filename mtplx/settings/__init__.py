"""The settings schema, its parsers and the config file."""
