"""Recall from tape: a task asks Rucio for a copy on disk, and waits for it in TAPERECALL."""
