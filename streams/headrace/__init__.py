"""Headrace: an event-sourced GPU scheduler for Kubernetes."""
