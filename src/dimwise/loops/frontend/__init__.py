"""From Python source, a function or the builder to the IR."""
