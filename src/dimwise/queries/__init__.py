"""Query files: one JSON question a line."""
