"""Raw Kubernetes JSON to the slim models. This is the one place where objects are validated."""
