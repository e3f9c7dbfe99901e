"""Real experience: the store on disk, importers, and the replay buffer on the device."""
