"""What actions and plugins implement, and how they are found."""
