"""The job wrapper. It is shipped as a zipapp under another package name, so its imports are relative."""
