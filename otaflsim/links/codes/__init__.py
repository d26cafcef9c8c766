"""How a digital packet becomes channel uses, and whether it arrives."""
