"""The intermediate representation: calls, checks, conditionals and loops."""
