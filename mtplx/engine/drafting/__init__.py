"""Drafters, and the policy that decides how many tokens they draft."""
