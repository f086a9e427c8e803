"""`pretrain`: training on plain text."""
