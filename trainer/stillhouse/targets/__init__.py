"""Running the teacher, and writing and reading its cache."""
