"""The parts of attention: sequences, masks, the softmax and the order of tiles."""
