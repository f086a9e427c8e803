"""Writing files durably, reading stored ones safely, and replacing only those that we wrote."""
