"""Conversion to fewer K/V heads: mean pooling, low-rank fusion and the layerwise fit."""
