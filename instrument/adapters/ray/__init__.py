"""Ray's tasks, actors and datasets, and the way of their journals to the driver."""
