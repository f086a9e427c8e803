"""A run: fitting it to the device, the loop and its steps, validation, resuming and exporting."""
