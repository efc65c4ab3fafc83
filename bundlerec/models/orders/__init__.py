"""Learning from orders: BRIDGE's generator, counts, and the scorers that join them."""
