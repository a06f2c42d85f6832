"""Pins what release 0.1.0 offers. These tests use only the public names and the command."""
