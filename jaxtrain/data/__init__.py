"""Order rows, cut them into batches, and bring them to the device."""
