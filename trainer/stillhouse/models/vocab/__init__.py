"""Trimming a vocabulary, and mapping between its old and new ids."""
