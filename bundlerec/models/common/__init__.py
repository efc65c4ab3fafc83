"""Layers, losses and samplers that several models share."""
