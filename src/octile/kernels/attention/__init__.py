"""The attention kernels, and the parts that they share."""
