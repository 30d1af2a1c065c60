"""Parses request bodies: the fields, messages and checks that the APIs share."""
