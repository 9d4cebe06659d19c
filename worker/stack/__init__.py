"""The whole service on one machine: Redis, an HTCondor pool, a worker and Flower."""
