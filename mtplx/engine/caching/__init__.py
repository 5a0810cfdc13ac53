"""The prefix cache and the memory budget."""
