"""What is known of a program: facts in scope, accesses, dependences and bounds."""
