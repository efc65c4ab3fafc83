"""The fast model, in which a user is the sum of their history."""
