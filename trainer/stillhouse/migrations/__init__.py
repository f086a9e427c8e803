"""Turning what an earlier format stored into today's, as it is read. No other code knows of those formats."""
