"""Front ends that put Octile behind other libraries' interfaces. Import the one that you need."""
