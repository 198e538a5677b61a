"""`record_calls` and `export_calls`: exports a model from real calls, in place of `Dim`s."""
