"""Loading models and the pieces that we add to them."""
