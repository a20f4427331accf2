"""Measurements of Headrace against real servers."""
