"""What a run leaves on disk: its folder, its checkpoint, and what identifies it."""
