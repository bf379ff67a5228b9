"""Calling an object that lives on every rank."""
