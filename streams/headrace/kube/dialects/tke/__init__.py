"""TKE's gpu-manager: shares and whole cards, by `vcuda-core` and `vcuda-memory`."""
