"""The HTTP server: protocols on the outside, one kind of request and event inside."""
