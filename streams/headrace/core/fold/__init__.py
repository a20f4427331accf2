"""How each record changes the state. These rules are part of the log's format."""
