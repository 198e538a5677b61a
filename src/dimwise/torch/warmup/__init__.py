"""`warm_up`: compiles every graph that the declared sizes need."""
