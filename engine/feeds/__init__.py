"""From the user's tensor files to what a model is fed."""
