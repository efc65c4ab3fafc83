"""What models and `parallel` agree on, so that neither imports the other."""
