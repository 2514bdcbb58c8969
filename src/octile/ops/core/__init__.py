"""What all operations share: how one is declared, planned, given a back end and registered with PyTorch."""
