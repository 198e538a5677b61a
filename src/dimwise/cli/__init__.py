"""The `dimwise` command."""
