"""Attention for Hopper. `kernel` shows how the roles fit together, and `consumer` holds the main loop."""
