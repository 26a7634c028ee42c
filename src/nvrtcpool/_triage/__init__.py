"""Finding out what is wrong: with the machine, or with a saved failure."""
