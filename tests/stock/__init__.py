"""`make stock`: stories on HTCondor as Debian packages it, with its own security and limits."""
