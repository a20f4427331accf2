"""The log: one small interface, on Kafka and on an SQLite file."""
