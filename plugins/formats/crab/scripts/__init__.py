"""Programs that load a user's file. They run in the Python of the user's CMSSW, which may be 2.7."""
