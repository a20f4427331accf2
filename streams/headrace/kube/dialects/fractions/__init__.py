"""KAI-Scheduler's fractions of a plain NVIDIA card, which a reservation pod holds."""
