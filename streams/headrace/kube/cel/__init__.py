"""CEL device selectors, evaluated in a child process with limits on CPU time and memory."""
