"""Deciding and bounding: ranges, facts, witnesses and linear reasoning."""
