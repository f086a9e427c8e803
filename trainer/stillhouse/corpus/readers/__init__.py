"""From the user's files to records."""
