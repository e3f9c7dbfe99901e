"""Building blocks for both world models and policies."""
