"""The Kubernetes edge: objects to events, and commands to API calls."""
