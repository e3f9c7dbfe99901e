"""Network layers, for both models and policies."""
