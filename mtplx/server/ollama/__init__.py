"""Ollama's API: chat, generation and the listing of models."""
