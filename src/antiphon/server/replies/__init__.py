"""A model's events, gathered into the shapes that clients read."""
