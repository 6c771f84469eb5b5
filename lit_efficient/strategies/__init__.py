"""Strategies that apply techniques for the user."""
