"""A model that answers prompts, and the files that keep its answers."""
