"""What a stored run shows: its model's forecasts and validation, and the verdict on its policy."""
