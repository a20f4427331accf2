"""The protocols of the node agents, one package each. The node decides which one applies."""
