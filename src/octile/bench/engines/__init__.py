"""Racing whole vLLM engines, each in a process of its own."""
