"""The round that every command drives: plan, draft, verify, commit."""
