"""HAMi: shares by memory and cores, which its device plugin enforces."""
