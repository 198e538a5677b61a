"""One transformation a file, each proving itself legal, and the optimiser that chooses them."""
