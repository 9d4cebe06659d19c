"""The product behind the unmodified crabserver, `crab` and Publisher. docs/crabserver.md describes it."""
