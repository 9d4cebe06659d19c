"""Task formats: files that become a TaskRequest."""
