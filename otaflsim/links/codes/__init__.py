"""Channel codes, which decide how many channel uses a packet takes and whether it arrives."""
