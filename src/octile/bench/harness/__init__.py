"""What every suite is built from: cases and their inputs, checks, timing, reports and charts."""
