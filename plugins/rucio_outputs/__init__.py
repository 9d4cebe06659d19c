"""Outputs under /store/user/rucio and /store/group/rucio, which Rucio takes to their destination."""
