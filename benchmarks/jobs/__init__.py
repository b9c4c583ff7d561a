"""Three loading jobs, each written for pipespan and for its peers."""
