"""The modules that users put in their models."""
