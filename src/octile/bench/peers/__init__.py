"""The other libraries' implementations that Octile is raced against."""
