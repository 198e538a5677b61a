"""Errors, suggested Dims and reports, in the user's own names and source lines."""
