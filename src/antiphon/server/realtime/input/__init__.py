"""What the person says: the input audio buffer, its turns and their transcripts."""
