"""The model loop and its recursion."""
