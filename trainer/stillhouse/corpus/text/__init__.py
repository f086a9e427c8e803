"""From plain text to token files, and from those to windows."""
