"""BGCN: graph propagation at the item level and at the bundle level."""
