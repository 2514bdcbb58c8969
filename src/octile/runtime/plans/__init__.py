"""Plans that are free of lengths: a planner runs once on slots, and each call binds its own numbers to them."""
