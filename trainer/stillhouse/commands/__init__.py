"""One module for each command. train.py tells the whole story in order."""
