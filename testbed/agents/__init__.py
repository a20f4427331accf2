"""Emulated node agents, written from their protocols and independent of the code under test."""
