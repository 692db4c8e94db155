"""This package holds the wire formats of hosted models, one to a module. Each writes a request and reads a reply."""
