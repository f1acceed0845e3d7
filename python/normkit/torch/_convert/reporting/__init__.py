"""`report`: what becomes of each norm, forecast from the source or seen on an example."""
