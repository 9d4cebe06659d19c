from tests.support.rucio.running import environment

environment()
