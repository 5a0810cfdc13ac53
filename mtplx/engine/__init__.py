"""From a request to its text: scheduling, drafting, the round, caching and output."""
