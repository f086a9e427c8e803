"""Judging and training an encoder by the frozen model that consumes its states."""
