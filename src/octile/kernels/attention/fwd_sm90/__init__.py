"""Prefill attention for Hopper. `kernel` shows how the warp roles fit together, and `mainloop` holds the main loop."""
