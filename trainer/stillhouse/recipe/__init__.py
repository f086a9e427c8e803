"""The recipe: its schema, the role of each key, and reading it from YAML and overrides."""
