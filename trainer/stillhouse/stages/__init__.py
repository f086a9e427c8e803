"""The stages before training. Each is a function from inputs to a finished, fingerprinted folder."""
