"""Made-up histories of the service: the real engine on a real Redis, against a model of two schedds.

machine.py draws the events, world.py carries them out, and checks.py and ending.py say what must hold.
audit.py fetches the outputs, and counts the inputs that they name.
"""
