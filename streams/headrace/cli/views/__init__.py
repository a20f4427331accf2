"""What the commands find, laid out for people."""
