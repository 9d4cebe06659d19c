"""What CMS's policy package allows and stock Rucio does not. The permissions stay Rucio's generic ones."""

SUPPORTED_VERSION = ">=41"
