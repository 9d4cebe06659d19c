"""Runs actions as Celery chains, and keeps tasks moving."""
