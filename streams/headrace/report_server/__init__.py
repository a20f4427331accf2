"""The extension API server behind `kubectl headrace`."""
