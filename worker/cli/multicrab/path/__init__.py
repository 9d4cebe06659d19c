"""Each of these, when imported by its bare name, puts our stand-ins in the place of CRAB's modules."""
