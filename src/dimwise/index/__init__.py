"""Index arithmetic: simplification under facts, blocks and layouts."""
