"""Real experience: on disk, from elsewhere, and as batches on the device."""
