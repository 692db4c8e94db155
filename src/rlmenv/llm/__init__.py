"""One async chat protocol, and the models behind it."""
