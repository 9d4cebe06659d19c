"""What operators look at: metrics, Flower and the checks of `taskworker doctor`."""
