"""What a task is: the request, its jobs and the record of its progress."""
