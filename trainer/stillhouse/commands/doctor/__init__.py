"""`doctor`: proving a machine with tiny models, and no download."""
